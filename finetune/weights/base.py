"""`BaseModel`, a base model on disk. Its config is read at once, and its weights on demand."""

import copy
import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.errors import UserError, brief
from finetune.io.files import cache_root, file_digest, read_json, write_text
from finetune.io.hub import NOTES_FILE, Format, ModelFiles
from finetune.weights.families import FileLayout
from finetune.weights.quantized.schemes import dequantized, read_config
from finetune.weights.tensors import Lazy, Tensors, open_tensors, stated_dtype
from model.backbone import Backbone
from model.blueprint import Blueprint

Shapes = dict[str, tuple[int, ...]]
_NAMED_PROBLEMS = 3


@dataclass(frozen=True)
class StoredWeights:
    tensors: Tensors  # under the backbone's names
    layout: FileLayout = FileLayout()  # how Hugging Face's files hold those
    vision: Tensors = field(default_factory=dict)  # not trained, only copied into exports


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def fingerprint_rows(tensor: Tensor) -> Tensor:
    """Returns two rows of a tensor, or all of a vector: enough to tell it from another."""
    if tensor.ndim <= 1:
        return tensor.flatten().contiguous()
    return torch.stack([tensor[len(tensor) // 2], tensor[-1]])


def fingerprint_of(tensors: list[Lazy]) -> str:
    """Returns a digest of two rows of each tensor, in bfloat16."""
    digest = hashlib.sha256()
    for lazy in tensors:
        rows = fingerprint_rows(lazy.load()).bfloat16()
        digest.update(rows.view(torch.int16).numpy().tobytes())
    return digest.hexdigest()[:32]


def _resized(count: int, lazy: Lazy) -> Tensor:
    """Returns the matrix cut to `count` rows, or padded with its mean row."""
    matrix = lazy.load()
    mean = matrix.mean(0, keepdim=True, dtype=torch.float32).to(matrix.dtype)
    return torch.cat([matrix[:count], mean.expand(max(count - len(matrix), 0), -1)])


def changed_config(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Returns the changed config. A multimodal one keeps vocab_size in its text_config."""
    if not isinstance(config.get("text_config"), dict):
        return config | changes
    outer = {key: value for key, value in changes.items() if key != "vocab_size" or key in config}
    return config | outer | {"text_config": config["text_config"] | changes}


class BaseModel:
    """Connects a backbone to a model's files.

    This class serves as it is for a backbone whose parameters are named as in the files.
    """

    head = "lm_head.weight"  # the head's name, even if it is tied and so has no tensor
    backbone_name = "native"  # the value of the config key `backbone`
    wrapped = False  # whether the language model is part of a multimodal model
    table_changes: dict[str, Any] = {}  # overrides of vocab_size and tie_word_embeddings

    def __init__(self, files: ModelFiles, backbone: Backbone) -> None:
        self.files = files
        self.backbone = backbone

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_config(self.files.config)

    @cached_property
    def stored(self) -> StoredWeights:
        """Returns the checked, lazy tensors. For a hub model, this downloads the weights."""
        return self.stored_in(self.read_files())

    def stored_in(self, found: Tensors) -> StoredWeights:
        """Checks and sorts tensors that are named as in the model's files."""
        shapes = self.backbone.shapes
        self.require_shapes(found, shapes)
        return StoredWeights({name: found[name] for name in shapes})

    @property
    def adapter_layout(self) -> FileLayout:
        """Returns the names that PEFT gives the modules."""
        return FileLayout()

    @property
    def never_downcast(self) -> frozenset[str]:
        """Names the tensors that transformers keeps in float32, or that aren't floating point."""
        return frozenset()

    @property
    def tower_parameters(self) -> int:
        """Counts the parameters of vision and audio towers, if the config gives them."""
        return 0

    @property
    def stacks(self) -> dict[str, list[str]]:
        """Maps each module of fused experts to its projections."""
        return {}

    @property
    def adapter_keys(self) -> dict[str, str]:
        """Maps each module whose name PEFT would rename on loading to the key to save it under."""
        return {}

    @property
    def transposed(self) -> set[str]:
        """Names the weights that PEFT's model holds as (in, out)."""
        return set()

    @property
    def auto_class(self) -> str:
        """Names the class that loads this model in transformers."""
        return "AutoModelForImageTextToText" if self.wrapped else "AutoModelForCausalLM"

    def counts(self, blueprint: Blueprint) -> tuple[int, int]:
        """Returns the number of trainable parameters, and of all parameters."""
        trainable, total = blueprint.counts()
        return trainable, total + self.tower_parameters

    def with_vocabulary(self, size: int) -> tuple[dict[str, Any], Shapes]:
        """Returns the config and the tensor shapes that this model has with `size` tokens."""
        config = copy.deepcopy(self.config)
        config.get("text_config", config)["vocab_size"] = size
        embeddings = dict.fromkeys(self.backbone.tables, (size, self.backbone.dim))
        return config, self.backbone.shapes | embeddings

    def with_embeddings(self, changes: dict[str, Any]) -> "BaseModel":
        """Returns this model with the vocab_size or tie_word_embeddings that an adapter needs."""
        if changes == self.table_changes:
            return self
        return type(self)(self.files, changes)  # type: ignore[arg-type]

    def with_tower(self) -> "BaseModel":
        """Returns this model with its vision tower among the backbone's tensors, to be adapted."""
        raise UserError(
            f"lora.vision needs a model with a vision tower, on backbone: transformers. Remove "
            f"that key, since {self.files.name} is not one."
        )

    def adjust_embeddings(self, found: Tensors, embedding: str, head: str) -> None:
        """Unties and resizes the embedding and the head in `found`, as `table_changes` says."""
        if "tie_word_embeddings" in self.table_changes:
            tied = found.get(embedding) or found.get(head)
            found |= {name: tied for name in (embedding, head) if tied and name not in found}
        if size := self.table_changes.get("vocab_size"):
            for name in {embedding, head} & found.keys():
                shape = (size, *found[name].shape[1:])
                found[name] = Lazy(shape, found[name].dtype, partial(_resized, size, found[name]))

    def renamed(self, key: str) -> str:
        """Returns a name in the model's files as transformers renames it when it loads them."""
        return key

    @property
    def architecture(self) -> str:
        """Returns a digest of the config, which identifies it in a run without a `BaseRecord`."""
        return file_digest(self.files.config)[:12]

    def effective_config(self, config: dict[str, Any], file_format: Format) -> dict[str, Any]:
        """Returns the settings that this backbone would take from a config, with defaults."""
        return config

    def expected_dtypes(self) -> dict[str, torch.dtype]:
        """Returns each tensor's stored dtype, or the config's until the weights are downloaded."""
        if not self.files.needs_download:
            with suppress(UserError):  # a plan needs no weights, and a run checks them itself
                return {name: lazy.dtype for name, lazy in self.tensors.items()}
        dtype = stated_dtype([self.config, self.config.get("text_config") or {}])
        return dict.fromkeys(self.backbone.shapes, dtype) if dtype else {}

    def tensors_to_fingerprint(self) -> list[Lazy]:
        return list(self.tensors.values())

    @property
    def tensors(self) -> Tensors:
        return self.stored.tensors

    @property
    def embedding(self) -> str:
        return self.backbone.tables[0]

    @property
    def tied(self) -> bool:
        return len(self.backbone.tables) == 1

    @property
    def dtype(self) -> torch.dtype:
        return self.dtype_of(self.tensors)

    def dtype_of(self, tensors: Tensors) -> torch.dtype:
        """Returns the dtype of the projections. Norms are often stored wider."""
        first_projection = next(iter(self.backbone.projections))
        return tensors[first_projection].dtype

    @cached_property
    def notes(self) -> dict[str, Any]:
        """Returns the shardtune.json of a model that shardtune wrote. See lineage.py."""
        notes = read_optional_json(self.files.folder / NOTES_FILE)
        if stages := notes.get("made_from"):
            for stage, model in zip(stages, recall_folders(notes), strict=False):
                stage["model"] = model
        return notes

    @property
    def new_tokens(self) -> range:
        """Returns the ids that a vocabulary extension added."""
        return range(*self.notes.get("new_tokens", [0]))

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the language model's weights, whatever the file format and dtype."""
        return fingerprint_of(self.tensors_to_fingerprint())

    def check_weights(self) -> None:
        """Raises if the files don't hold the tensors that the config promises."""
        _ = self.stored

    def read_files(self) -> Tensors:
        """Returns every tensor, dequantised, under its name in the unquantised model's files."""
        return dequantized(self.open_files(), self.config, self.files.name)

    def open_files(self) -> Tensors:
        found: Tensors = {}
        for path in self.files.weight_files():
            shard = open_tensors(path)
            if found.keys() & shard.keys():
                raise UserError(
                    f"{self.files.name} holds some tensors twice, in "
                    f"{brief(', '.join(self.files.weights))}. "
                    "Remove the files that an earlier save left behind."
                )
            found |= shard
        return found

    def drop_tied_head(self, found: Tensors, embedding: str, head: str) -> None:
        """Leaves a tied matrix in `found` once. Files may hold it under either name, or both."""
        if not self.tied or head not in found:
            return
        head_weight = found.pop(head)
        embedding_weight = found.setdefault(embedding, head_weight)
        rows = [fingerprint_rows(weight.load()) for weight in (embedding_weight, head_weight)]
        if not torch.equal(*rows):
            raise UserError(
                f"{self.files.config} ties the embeddings, but {head} differs from them. "
                "Set tie_word_embeddings to false there."
            )

    def require_shapes(self, found: Tensors, expected: Shapes) -> None:
        problems = [f"{name} is missing" for name in expected if name not in found]
        problems += [f"{name} is not part of the model" for name in found if name not in expected]
        for name, shape in expected.items():
            if name in found and found[name].shape != shape:
                problems.append(f"{name} is {list(found[name].shape)}, not {list(shape)}")
        if not problems:
            return
        named = "; ".join(problems[:_NAMED_PROBLEMS])
        if len(problems) > _NAMED_PROBLEMS:
            named += f", and {len(problems) - _NAMED_PROBLEMS} more"
        raise UserError(
            f"The weights in {self.files.name} don't match its {self.files.config.name}: {named}. "
            "Check that every file is there, and from the same model."
        )


def _note_path(recorded: dict[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps(recorded, sort_keys=True).encode()).hexdigest()
    return cache_root() / "bases" / digest[:32]


def remember_folders(recorded: dict[str, Any], folders: list[str | None]) -> None:
    """Notes in the user's cache the local folders that an export leaves out for privacy.

    The note's name is a digest of `recorded`, which is what the export does say of its base.
    """
    note = _note_path(recorded)
    with suppress(OSError):  # without the note, a command asks for --model
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_text(note, json.dumps(folders))


def recall_folders(recorded: dict[str, Any]) -> list[str | None]:
    """Returns the folders that were noted for an export, or none if it is from another machine."""
    try:
        return json.loads(_note_path(recorded).read_bytes())
    except (OSError, ValueError):
        return []
