"""Adds tokens to a model's tables and its tokenizer."""

import shutil
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from finetune.errors import UserError, brief
from finetune.files import atomic, read_json, require_space, write_json
from finetune.hub import NOTES_FILE
from finetune.tokenizer.files import V1_SIZE, V3_SIZE, bundled, hf_tokenizer, is_meta
from finetune.weights.formats import hf, mistral
from finetune.weights.native import NativeModel
from finetune.weights.tensors import Lazy, Tensors, write_safetensors

# v3 puts its control tokens right after <unk>, <s> and </s>, and moves every other token up.
V3_CONTROL_TOKENS = range(3, 3 + V3_SIZE - V1_SIZE)
_HEAD_NOISE = 0.05


def _extended(table: Lazy, new: range, resume_at: int, noise: float, seed: int) -> Tensor:
    """New rows lie around the mean row, so a new token's logit is about the mean logit: never a likely one."""
    old = table.load()
    chunks = (old if resume_at == new.start else old[: new.start]).split(
        4096
    )  # the rows of real tokens
    count = sum(len(chunk) for chunk in chunks)
    mean = torch.stack([chunk.double().sum(0) for chunk in chunks]).sum(0) / count
    spread = (
        torch.stack([(chunk - mean).square().sum(0) for chunk in chunks]).sum(0) / count
    ).sqrt()
    jitter = torch.randn(len(new), old.shape[1], generator=torch.Generator().manual_seed(seed))
    return torch.cat(
        [old[: new.start], (mean + noise * spread * jitter).to(old.dtype), old[resume_at:]]
    )


def _with_new_rows(base: NativeModel, new: range, resume_at: int) -> Tensors:
    """The old rows from `resume_at` on follow the new ones."""
    tensors = dict(base.tensors)
    shape = (new.stop + max(base.args.vocab_size - resume_at, 0), base.args.dim)
    for seed, name in enumerate(("tok_embeddings.weight", "output.weight")):
        if name in tensors:
            # Input rows must differ enough for frozen ones to be told apart.
            noise = _HEAD_NOISE if base.args.tied or name == "output.weight" else 1.0
            load = partial(_extended, tensors[name], new, resume_at, noise, seed)
            tensors[name] = Lazy(shape, tensors[name].dtype, load)
    return tensors


def extend_to_v3(base: NativeModel, out: Path) -> range:
    if base.files.format == "hf" or is_meta(base.config):
        raise UserError(
            f"{base.files.name} is not in Mistral's format. Give your own tokens with --add_tokens, or first run: "
            f"python -m utils.export --model {base.files.name} --format mistral --out DIR"
        )
    if base.args.vocab_size != V1_SIZE:
        raise UserError(
            f"{base.files.name} has {base.args.vocab_size:,} tokens. Only a 32,000-token model needs this."
        )
    tensors = _with_new_rows(base, V3_CONTROL_TOKENS, V3_CONTROL_TOKENS.start)
    require_space(out, sum(lazy.nbytes for lazy in tensors.values()), "the extended model")
    with atomic(out, folder=True) as folder:
        write_json(folder / "params.json", mistral.params_for(base) | {"vocab_size": V3_SIZE})
        write_json(
            folder / NOTES_FILE, {"new_tokens": [V3_CONTROL_TOKENS.start, V3_CONTROL_TOKENS.stop]}
        )
        shutil.copyfile(bundled(V3_SIZE), folder / "tokenizer.model.v3")
        write_safetensors(folder / "consolidated.safetensors", mistral.file_tensors(base, tensors))
    return V3_CONTROL_TOKENS


def add_tokens(base: NativeModel, tokens: list[str], out: Path) -> range:
    from tokenizers import AddedToken

    if base.files.format != "hf":
        raise UserError(
            "--add_tokens needs a Hugging Face model. First run: "
            f"python -m utils.export --model {base.files.name} --format hf --out DIR"
        )
    tokenizer = hf_tokenizer(base.files.folder)
    known = tokenizer.get_vocab()
    if present := [token for token in tokens if token in known]:
        raise UserError(
            f"--add_tokens: the model already has {brief(', '.join(present))}. Remove them from the file."
        )
    first = min(max(known.values()) + 1, base.args.vocab_size)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens])
    new = range(first, max(tokenizer.convert_tokens_to_ids(tokens)) + 1)
    tensors = _with_new_rows(
        base, new, new.stop
    )  # rows that only padded the table are used up first
    require_space(out, sum(lazy.nbytes for lazy in tensors.values()), "the extended model")
    with atomic(out, folder=True) as folder:
        hf.write_model(folder, base, tensors, None)
        for stale in (
            "vocab.json",
            "merges.txt",
            "added_tokens.json",
            "special_tokens_map.json",
            "tekken.json",
        ):
            (folder / stale).unlink(missing_ok=True)
        tokenizer.save_pretrained(folder)
        config = read_json(folder / "config.json")
        config.get("text_config", config)["vocab_size"] = tensors["tok_embeddings.weight"].shape[0]
        write_json(folder / "config.json", config)
        earlier = base.new_tokens  # a second extension keeps the first one's rows trainable
        write_json(
            folder / NOTES_FILE,
            {"new_tokens": [earlier.start if earlier.stop == first else first, new.stop]},
        )
    return new
