"""A model that runs on transformers' own modules, in Hugging Face's files."""

import copy
import hashlib
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

import model
from finetune.errors import UserError, brief, log
from finetune.io.files import cache_root, read_json, write_json
from finetune.io.hub import Format, ModelFiles
from finetune.weights.base import BaseModel, Shapes, StoredWeights, changed_config
from finetune.weights.config_json import modernised
from finetune.weights.conversions import Conversion, names_that_survive_renaming, renaming_of
from finetune.weights.families import FileLayout
from finetune.weights.quantized import declared
from finetune.weights.quantized.schemes import read_config, refuse_other_schemes, unquantized_config
from finetune.weights.tensors import Lazy, Tensors
from model.hf import shrinking, stock
from model.hf.backbone import HfBackbone
from model.hf.findings import Findings
from model.hf.layers import Form, loaded_dtypes
from model.hf.proof import prove
from model.hf.stock import Settings
from model.images import ImageRules

T = TypeVar("T", Findings, ImageRules)

_OTHER_TASKS = ("Classification", "QuestionAnswering", "MaskedLM", "RewardModel", "Retrieval")
_BOOKKEEPING_KEYS = ("_name_or_path", "transformers_version", "auto_map")


def cached_proof(about: list[Any], kind: type[T], run: Callable[[], T]) -> T:
    """Returns a start-up proof's result, cached by what it is `about`, the libraries and source."""
    facts = [*about, transformers.__version__, torch.__version__]
    digest = hashlib.sha256(json.dumps(facts, default=str).encode())
    for source in sorted(Path(model.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    path = cache_root() / "proofs" / f"{digest.hexdigest()[:32]}.json"
    with suppress(OSError, UserError, TypeError):  # not there, or damaged
        return kind(**read_json(path))
    result = run()
    with suppress(OSError):  # the next command will only have to wait again
        write_json(path, asdict(result))
    return result


def findings_for(settings: Settings) -> Findings:
    return cached_proof([settings], Findings, lambda: prove(settings))


def reshaped(lazy: Lazy, change: Any) -> Lazy:
    """Returns the tensor after a change that may give it another shape."""
    shape = change(torch.empty(lazy.shape, device="meta")).shape
    return lazy.map(change, tuple(shape))


def _in_our_form(form: Form, lazy: Lazy) -> Lazy:
    ours = reshaped(lazy, form.to_ours)
    return lazy.map_rows(form.to_ours, ours.shape) if form.experts else ours


def in_transformers(forms: dict[str, Form], tensors: Tensors) -> Tensors:
    """Returns the backbone's tensors with the names and shapes that transformers gives them."""
    in_memory = {}
    for name, lazy in tensors.items():
        if form := forms.get(name):
            in_memory[form.name] = reshaped(lazy, form.to_stock)
        else:
            in_memory[name] = lazy
    return in_memory


@dataclass(frozen=True)
class _Layout(FileLayout):
    forms: dict[str, Form]
    conversion: Conversion

    def to_file(self, tensors: Tensors) -> Tensors:
        return self.conversion.to_file(in_transformers(self.forms, tensors))


def _settings(files: ModelFiles, raw: dict[str, Any]) -> Settings:
    """Returns the config as transformers reads it, with every default filled in."""
    kind = raw.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{files.config}: architecture {brief(kind)} is not in transformers "
            f"{transformers.__version__}, and a model's own code is never run. "
            "Use another model, or a newer shardtune, which takes a newer transformers."
        )
    try:
        with stock.quietly():
            config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    except Exception as error:
        raise UserError(
            f"{files.config} is not a valid config ({brief(error)}). Get the file again."
        ) from error
    settings = unquantized_config(config.to_dict())
    for key in _BOOKKEEPING_KEYS:
        settings.pop(key, None)
    if kind == "mistral3" and "tie_word_embeddings" not in raw:
        # Mistral Small 3 has an untied head, though its wrapper's default is to tie.
        settings["tie_word_embeddings"] = False
    classes = [str(name) for name in raw.get("architectures") or [kind]]
    has_other_task = any(name.endswith(_OTHER_TASKS) for name in classes)
    if has_other_task or config.is_encoder_decoder or not stock.class_name(settings):
        raise UserError(
            f"{files.config}: {brief(classes[0])} is not a causal language model. Use one that is."
        )
    return settings


class TransformersModel(BaseModel):
    backbone: HfBackbone
    backbone_name = "transformers"

    def __init__(
        self,
        files: ModelFiles,
        table_changes: dict[str, Any] | None = None,
        has_tower: bool = False,
    ) -> None:
        if files.format != "hf":
            raise UserError(
                f"backbone: transformers needs Hugging Face's files, and {files.name} has "
                "Mistral's. Remove that key, or convert it with `finetune export --format hf`."
            )
        self.table_changes = table_changes or {}
        self.config = changed_config(modernised(read_config(files.config)), self.table_changes)
        refuse_other_schemes(self.config, files.config)
        self.settings = changed_config(_settings(files, self.config), self.table_changes)
        try:
            backbone = HfBackbone(self.settings, findings_for(self.settings), has_tower=has_tower)
        except stock.Unsupported as error:
            if has_tower:  # it was opened without the tower first
                raise UserError(
                    f"lora.vision does not work with {files.name}, since {error}. Remove that key."
                ) from error
            raise UserError(
                f"{files.config}: architecture {self.settings['model_type']} can't be trained "
                f"here, since {error}. Use another model."
            ) from error
        except MemoryError as error:
            raise UserError(
                f"This machine ran out of memory while checking a small copy of {files.name}. "
                "Free some, and run the command again."
            ) from error
        except (ValueError, TypeError, RuntimeError, ArithmeticError) as error:
            raise UserError(
                f"transformers can't build a model from {files.config} ({brief(error)}). "
                "Get the file again."
            ) from error
        super().__init__(files, backbone)
        self.head = backbone.head_name
        self.wrapped = stock.is_wrapper(self.settings)

    def with_embeddings(self, changes: dict[str, Any]) -> BaseModel:
        if changes == self.table_changes:
            return self
        return TransformersModel(self.files, changes, self.backbone.has_tower)

    def with_tower(self) -> BaseModel:
        if self.backbone.has_tower:
            return self
        if not self.wrapped:
            return super().with_tower()
        return TransformersModel(self.files, self.table_changes, has_tower=True)

    def tensors_named(self, shapes: Shapes, changed: Tensors) -> Tensors:
        """Returns any of the model's tensors by their names in memory, with the files `changed`."""
        found = Conversion(self._meta_model, self.read_files() | changed).tensors
        tensors = {name: found[name] for name in shapes if name in found}
        self.require_shapes(tensors, shapes)
        return tensors

    def effective_config(self, config: dict[str, Any], file_format: Format) -> dict[str, Any]:
        # Only from a file does transformers read a config as it does when it loads the model.
        with tempfile.TemporaryDirectory() as folder:
            files = replace(self.files, folder=Path(folder))
            write_json(files.config, config)
            return _settings(files, config) | {"quantization": declared.statement(config)}

    @property
    def text_settings(self) -> Settings:
        """Returns the language model's part of the config."""
        return shrinking.text_settings(self.settings)

    @property
    def auto_class(self) -> str:
        return str(stock.class_name(self.settings))

    @property
    def stacks(self) -> dict[str, list[str]]:
        return self.backbone.stacks()

    @property
    def transposed(self) -> set[str]:
        return {name for name, form in self.backbone.forms.items() if form.transposed}

    @cached_property
    def adapter_keys(self) -> dict[str, str]:
        return names_that_survive_renaming(self._meta_model, list(self.backbone.expert_counts))

    @cached_property
    def _meta_model(self) -> Any:
        return stock.full_model(self.settings, torch.bfloat16)

    @cached_property
    def never_downcast(self) -> frozenset[str]:
        dtypes = loaded_dtypes(self._meta_model, torch.bfloat16)
        return frozenset(name for name, dtype in dtypes.items() if dtype != torch.bfloat16)

    @cached_property
    def tower_parameters(self) -> int:
        if not self.wrapped:
            return 0
        total = sum(parameter.numel() for parameter in self._meta_model.parameters())
        return total - self.backbone.parameter_count

    def renamed(self, key: str) -> str:
        return self._renaming(key)

    @cached_property
    def _renaming(self) -> Callable[[str], str]:
        return renaming_of(self._meta_model)

    def stored_in(self, found: Tensors) -> StoredWeights:
        conversion = Conversion(self._meta_model, found)
        found = dict(conversion.tensors)
        self.adjust_embeddings(found, self.embedding, self.head)
        self.drop_tied_head(found, self.embedding, self.head)
        forms = self.backbone.forms
        in_memory = {
            name: forms[name].name if name in forms else name for name in self.backbone.shapes
        }
        wanted = self._meta_model.state_dict()
        expected = {name: tuple(wanted[name].shape) for name in in_memory.values()}
        self.require_shapes({name: found[name] for name in expected if name in found}, expected)
        if unused := conversion.unused():
            log.warning(
                f"{self.files.name} holds {len(unused):,} tensor(s) that its config.json has no "
                f"place for, such as {brief(unused[0])}. They are not used, and exports keep them."
            )

        tensors = {}
        for name, theirs in in_memory.items():
            tensors[name] = found[theirs]
            if name in forms:
                tensors[name] = _in_our_form(forms[name], found[theirs])
        carried = conversion.apart_from({*in_memory.values(), self.head})
        return StoredWeights(tensors, _Layout(forms, conversion), carried)

    def tensors_to_fingerprint(self) -> list[Lazy]:
        """Returns the tensors as the files have them, since a fused one would be read in full."""
        carried = self.stored.vision
        if self.backbone.has_tower:  # a model has one fingerprint, whether or not its tower trains
            forms = self.backbone.forms
            language = [
                name for name in self.backbone.shapes if not self.backbone.is_of_tower(name)
            ]
            in_memory = {forms[name].name if name in forms else name for name in language}
            conversion = Conversion(self._meta_model, self.read_files())
            carried = conversion.apart_from(in_memory | {self.head})
        return [lazy for name, lazy in sorted(self.open_files().items()) if name not in carried]

    def with_vocabulary(self, size: int) -> tuple[dict[str, Any], Shapes]:
        config = copy.deepcopy(self.config)
        settings = copy.deepcopy(self.settings)
        text = shrinking.text_settings(settings)
        for key, value in text.items():
            if "vocab_size" in key and (
                value == self.backbone.vocab_size or "unpadded" in key and value
            ):
                text[key] = size
                config.get("text_config", config)[key] = size
        return config, HfBackbone(settings, self.backbone.findings).shapes
