"""Adds tokens to a model's tables and its tokenizer."""

import shlex
import shutil
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from finetune.errors import UserError, brief
from finetune.files import atomic, require_space, write_json
from finetune.hub import NOTES_FILE
from finetune.tokenizer.files import V1_SIZE, V3_SIZE, as_hf_tokenizer, bundled, is_meta
from finetune.weights.base import BaseModel
from finetune.weights.formats import hf, mistral
from finetune.weights.formats.chat_templates import by_name, write_templates
from finetune.weights.formats.hf_tokenizer import write_tokenizer
from finetune.weights.merge import AdapterInfo
from finetune.weights.new_words import with_words
from finetune.weights.tensors import Lazy, Tensors, total_bytes, write_safetensors

# v3 puts its control tokens right after <unk>, <s> and </s>, and moves every other token up.
V3_CONTROL_TOKENS = range(3, 3 + V3_SIZE - V1_SIZE)
# How far new rows lie from the mean row, as a share of the old rows' spread.
_HEAD_NOISE = 0.05
_EMBEDDING_NOISE = 1.0  # input rows must differ enough for frozen ones to be told apart
_CHUNK_ROWS = 4096  # in fp64 at a time
# These would still describe the tokenizer as it was.
_STALE_FILES = (
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)


def _mean_and_spread(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Of each column."""
    chunks = rows.split(_CHUNK_ROWS)
    sums = [chunk.double().sum(0) for chunk in chunks]
    mean = torch.stack(sums).sum(0) / len(rows)
    squares = [(chunk - mean).square().sum(0) for chunk in chunks]
    variance = torch.stack(squares).sum(0) / len(rows)
    return mean, variance.sqrt()


def _extended(table: Lazy, new: range, resume_at: int, noise: float, seed: int) -> Tensor:
    """New rows lie around the mean row, so a new token's logit is about the mean: never likely."""
    old = table.load()
    before = old[: new.start]
    after = old[resume_at:]
    # Unless the new rows push them up, those that follow only pad the table.
    is_insertion = resume_at == new.start
    mean, spread = _mean_and_spread(old if is_insertion else before)
    generator = torch.Generator().manual_seed(seed)
    jitter = torch.randn(len(new), old.shape[1], generator=generator)
    new_rows = mean + noise * spread * jitter
    return torch.cat([before, new_rows.to(old.dtype), after])


def _with_copied_rows(table: Lazy, rows: int) -> Tensor:
    """For what is not an embedding, such as a head's bias or a token's fixed experts."""
    old = table.load()
    if old.is_floating_point():
        typical = old.float().mean(0, keepdim=True).to(old.dtype)
    else:
        typical = old[-1:]
    return torch.cat([old, typical.expand(rows - len(old), *old.shape[1:])])


def _with_new_rows(base: BaseModel, new: range, resume_at: int) -> Tensors:
    """The old rows from `resume_at` on follow the new ones."""
    tensors = dict(base.tensors)
    rows_after = max(base.backbone.vocab_size - resume_at, 0)
    _, shapes = base.with_vocabulary(new.stop + rows_after)
    for seed, name in enumerate(base.backbone.tables):
        table = tensors[name]
        serves_as_head = base.tied or name == base.head
        noise = _HEAD_NOISE if serves_as_head else _EMBEDDING_NOISE
        load = partial(_extended, table, new, resume_at=resume_at, noise=noise, seed=seed)
        tensors[name] = Lazy(shapes[name], table.dtype, load)
    for name, lazy in tensors.items():
        if lazy.shape != shapes[name]:
            tensors[name] = Lazy(
                shapes[name], lazy.dtype, partial(_with_copied_rows, lazy, shapes[name][0])
            )
    return tensors


def _note_new_tokens(folder: Path, new: range) -> None:
    write_json(folder / NOTES_FILE, {"new_tokens": [new.start, new.stop]})


def extend_to_v3(base: BaseModel, out: Path) -> range:
    name = base.files.name
    if not mistral.is_format_of(base) or is_meta(base.config):
        raise UserError(
            f"{name} is not in Mistral's format. Give your own tokens with --add_tokens, "
            f"or first run: finetune export --model {shlex.quote(name)} --format mistral --out DIR"
        )
    if base.args.vocab_size != V1_SIZE:
        raise UserError(
            f"{name} has {base.args.vocab_size:,} tokens. Only a 32,000-token model needs this."
        )
    tensors = _with_new_rows(base, V3_CONTROL_TOKENS, resume_at=V3_CONTROL_TOKENS.start)
    require_space(out, total_bytes(tensors), "the extended model")
    with atomic(out, folder=True) as folder:
        write_json(folder / "params.json", mistral.params_for(base) | {"vocab_size": V3_SIZE})
        _note_new_tokens(folder, V3_CONTROL_TOKENS)
        shutil.copyfile(bundled(V3_SIZE), folder / "tokenizer.model.v3")
        write_safetensors(folder / "consolidated.safetensors", mistral.file_tensors(base, tensors))
    return V3_CONTROL_TOKENS


def add_tokens(base: BaseModel, tokens: list[str], out: Path) -> range:
    if base.files.format != "hf":
        raise UserError(
            "--add_tokens needs a Hugging Face model. First run: "
            f"finetune export --model {shlex.quote(base.files.name)} --format hf --out DIR"
        )
    tokenizer = as_hf_tokenizer(base.files)
    known = tokenizer.get_vocab()
    if present := [token for token in tokens if token in known]:
        raise UserError(
            f"--add_tokens: the model already has {brief(', '.join(present))}. "
            "Remove them from the file."
        )
    first = min(max(known.values()) + 1, base.backbone.vocab_size)
    spec = with_words(tokenizer, tokens, base.files.folder)
    last = max(token["id"] for token in spec["added_tokens"]) if spec["added_tokens"] else 0
    if isinstance(spec["model"]["vocab"], dict):
        last = max(last, *spec["model"]["vocab"].values())
    new = range(first, last + 1)
    # Rows that only padded the table are used up first.
    tensors = _with_new_rows(base, new, resume_at=new.stop)
    require_space(out, total_bytes(tensors), "the extended model")
    with atomic(out, folder=True) as folder:
        config, _ = base.with_vocabulary(tensors[base.embedding].shape[0])
        hf.write_model(folder, base, config, tensors, AdapterInfo())
        for stale in _STALE_FILES:
            (folder / stale).unlink(missing_ok=True)
        write_tokenizer(folder, tokenizer, spec)
        write_templates(folder, by_name(tokenizer.chat_template))
        trainable = new
        earlier = base.new_tokens
        if earlier.stop == new.start:  # a second extension keeps the first one's rows trainable
            trainable = range(earlier.start, new.stop)
        _note_new_tokens(folder, trainable)
    return new
