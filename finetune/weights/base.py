"""A base model on disk: its backbone at once, and its tensors, checked, when they are needed.

The user's cache has a note for each export, under a digest of what the export does record.
"""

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
from finetune.weights.quantized.schemes import dequantized
from finetune.weights.tensors import Lazy, Tensors, open_tensors
from model.backbone import Backbone
from model.blueprint import Blueprint


def _note_of(recorded: dict[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps(recorded, sort_keys=True).encode()).hexdigest()
    return cache_root() / "bases" / digest[:32]


def remember(recorded: dict[str, Any], folders: list[str | None]) -> None:
    note = _note_of(recorded)
    with suppress(OSError):  # without the note, a command asks for --model
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_text(note, json.dumps(folders))


def recall(recorded: dict[str, Any]) -> list[str | None]:
    """Returns no folders for an export from another machine."""
    try:
        return json.loads(_note_of(recorded).read_bytes())
    except (OSError, ValueError):
        return []


Shapes = dict[str, tuple[int, ...]]
_NAMED_PROBLEMS = 3
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class Stored:
    tensors: Tensors  # under the backbone's names
    layout: FileLayout = FileLayout()  # how Hugging Face's files hold those
    vision: Tensors = field(default_factory=dict)  # not trained, only carried along


def fingerprint_rows(tensor: Tensor) -> Tensor:
    """Enough of a tensor to tell it from another."""
    if tensor.ndim <= 1:
        return tensor.flatten().contiguous()
    return torch.stack([tensor[len(tensor) // 2], tensor[-1]])


def _with_rows(count: int, table: Tensor) -> Tensor:
    """Returns the table cut to so many rows, or filled up with its mean row."""
    mean = table.mean(0, keepdim=True, dtype=torch.float32).to(table.dtype)
    return torch.cat([table[:count], mean.expand(max(count - len(table), 0), -1)])


def with_table_changes(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A wrapper has the vocabulary's size in its language model's part, and the tie in both."""
    if not isinstance(config.get("text_config"), dict):
        return config | changes
    outer = {key: value for key, value in changes.items() if key != "vocab_size" or key in config}
    return config | outer | {"text_config": config["text_config"] | changes}


class BaseModel:
    """The files' side of the backbone seam.

    As it is, it serves a backbone whose parameters have the names that its files give them.
    """

    head = "lm_head.weight"  # the head's name, also where it is tied and has no tensor of its own
    backbone_name = "native"  # as the config's key has it
    wrapped = False  # the language model is part of a model with vision
    table_changes: dict[str, Any] = {}  # what `with_tables` has set in the config

    def __init__(self, files: ModelFiles, backbone: Backbone) -> None:
        self.files = files
        self.backbone = backbone

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.files.config)

    @cached_property
    def stored(self) -> Stored:
        """Downloads the weights, for a hub model."""
        return self.stored_in(self.read_files())

    def stored_in(self, found: Tensors) -> Stored:
        """Checks and sorts tensors that are named as in the model's files."""
        shapes = self.backbone.shapes
        self.require_shapes(found, shapes)
        return Stored({name: found[name] for name in shapes})

    @property
    def adapter_layout(self) -> FileLayout:
        """How PEFT names the modules."""
        return FileLayout()

    @property
    def never_narrowed(self) -> frozenset[str]:
        """The tensors that transformers keeps in float32, or that aren't floating point."""
        return frozenset()

    @property
    def tower_parameters(self) -> int:
        """How many there are beside the backbone's, if the config says. They are never loaded."""
        return 0

    @property
    def stacks(self) -> dict[str, list[str]]:
        """Each module of fused experts, with its projections."""
        return {}

    @property
    def adapter_keys(self) -> dict[str, str]:
        """PEFT renames an adapter's keys as it would the base's. These modules need another key."""
        return {}

    @property
    def transposed(self) -> set[str]:
        """The weights that PEFT's model holds as (in, out)."""
        return set()

    @property
    def stock_class(self) -> str:
        """What loads it in transformers."""
        return "AutoModelForImageTextToText" if self.wrapped else "AutoModelForCausalLM"

    def counts(self, blueprint: Blueprint) -> tuple[int, int]:
        """Trainable parameters, and all of them."""
        trainable, total = blueprint.counts()
        return trainable, total + self.tower_parameters

    def with_vocabulary(self, size: int) -> tuple[dict[str, Any], Shapes]:
        """The config and the shapes of this model with so many tokens."""
        config = copy.deepcopy(self.config)
        config.get("text_config", config)["vocab_size"] = size
        tables = dict.fromkeys(self.backbone.tables, (size, self.backbone.dim))
        return config, self.backbone.shapes | tables

    def with_tables(self, changes: dict[str, Any]) -> "BaseModel":
        """Returns this model with the vocab_size or tie_word_embeddings that an adapter needs."""
        if changes == self.table_changes:
            return self
        return type(self)(self.files, changes)  # type: ignore[arg-type]

    def fit_tables(self, found: Tensors, embedding: str, head: str) -> None:
        """Unties and resizes the files' tables, as `with_tables` was asked to."""
        if "tie_word_embeddings" in self.table_changes:
            table = found.get(embedding) or found.get(head)
            found |= {name: table for name in (embedding, head) if table and name not in found}
        if size := self.table_changes.get("vocab_size"):
            for name in {embedding, head} & found.keys():
                shape = (size, *found[name].shape[1:])
                found[name] = found[name].map(partial(_with_rows, size), shape)

    def renamed(self, key: str) -> str:
        """Returns a name in the model's files as transformers renames it when it loads them."""
        return key

    @property
    def architecture(self) -> str:
        """A digest of the config, which is all that a run without a record of its base holds."""
        return file_digest(self.files.config)[:12]

    def arithmetic(self, config: dict[str, Any], file_format: Format) -> dict[str, Any]:
        """What this backbone would take from that config, with the defaults filled in."""
        return config

    def expected_dtypes(self) -> dict[str, torch.dtype]:
        """Each tensor's in the files. Until those are here, the config's word is taken."""
        if not self.files.needs_download:
            with suppress(UserError):  # a plan needs no weights, and a run checks them itself
                return {name: lazy.dtype for name, lazy in self.tensors.items()}
        for part in (self.config, self.config.get("text_config") or {}):
            stated = str(part.get("dtype") or part.get("torch_dtype"))
            if stated in _DTYPES:
                return dict.fromkeys(self.backbone.shapes, _DTYPES[stated])
        return {}

    def fingerprinted(self) -> list[Lazy]:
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
        """That of the projections. Norms are often stored wider."""
        first_projection = next(iter(self.backbone.projections))
        return tensors[first_projection].dtype

    @cached_property
    def notes(self) -> dict[str, Any]:
        """Ours, if we made this model. lineage.py writes them."""
        path = self.files.folder / NOTES_FILE
        notes = read_json(path) if path.exists() else {}
        if stages := notes.get("made_from"):
            for stage, model in zip(stages, recall(notes), strict=False):
                stage["model"] = model
        return notes

    @property
    def new_tokens(self) -> range:
        """The ids that a vocabulary extension added."""
        return range(*self.notes.get("new_tokens", [0]))

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart from two rows of each tensor, whatever their format and dtype."""
        digest = hashlib.sha256()
        for lazy in self.fingerprinted():
            rows = fingerprint_rows(lazy.load()).bfloat16()
            digest.update(rows.view(torch.int16).numpy().tobytes())
        return digest.hexdigest()[:32]

    def check_weights(self) -> None:
        """Raises if the files don't hold the tensors that the config promises."""
        _ = self.stored

    def read_files(self) -> Tensors:
        """Every tensor, under its name in the files of the unquantised model."""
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
        """Files may hold a tied table under either name, or under both."""
        if not self.tied or head not in found:
            return
        twin = found.pop(head)
        table = found.setdefault(embedding, twin)
        if not torch.equal(fingerprint_rows(table.load()), fingerprint_rows(twin.load())):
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
