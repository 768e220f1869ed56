"""Writes a base model and what was trained on it, in any format."""

from dataclasses import replace
from pathlib import Path

import torch

from finetune.errors import UserError, log
from finetune.files import atomic, require_space
from finetune.hub import locate
from finetune.tokenizer.files import copy_tokenizer, is_meta
from finetune.weights import trained
from finetune.weights.base import BaseModel
from finetune.weights.formats import hf, mistral, peft
from finetune.weights.merge import AdapterInfo, Trained, merged, merged_tensors
from finetune.weights.native import NativeModel
from finetune.weights.params import params_of
from finetune.weights.tensors import Tensors, open_tensors, write_safetensors


def _write_merged(
    folder: Path, kind: str, base: BaseModel, tensors: Tensors, info: AdapterInfo
) -> None:
    if kind == "hf":
        hf.write_model(folder, base, tensors, info.chat_template, info.stop_token)
    else:
        assert isinstance(base, NativeModel)
        mistral.write_model(folder, base, tensors, info.chat_template)


def write_in_base_format(
    checkpoint: Path, base: BaseModel, result: Trained, as_adapter: bool
) -> None:
    """Fills the part of a checkpoint that other programs read."""
    native = base.files.format == "mistral"
    folder = checkpoint / ("consolidated" if native else "peft" if as_adapter else "hf")
    folder.mkdir()
    if as_adapter and native:
        assert isinstance(base, NativeModel)
        mistral.write_adapter(folder, base, result, base.dtype)
    elif as_adapter:
        peft.write_adapter(folder, base, result, base.dtype)
        copy_tokenizer(base.files, folder, result.info.chat_template)
    else:
        _write_merged(folder, base.files.format, base, merged(base, result), result.info)


def export(
    base: NativeModel,
    result: Trained | None,
    kind: str,
    out: Path,
    dtype: torch.dtype | None = None,
    gguf_type: str = "f16",
) -> None:
    info = result.info if result else AdapterInfo()
    if kind == "peft":
        if result is None:
            raise UserError("--format peft writes an adapter, so it needs --checkpoint.")
        with atomic(out, folder=True) as folder:
            peft.write_adapter(folder, base, result, dtype or base.dtype)
            if base.files.format == "hf":
                copy_tokenizer(base.files, folder, info.chat_template)
        if info.quantize:
            log.warning(
                f"This adapter was trained on {info.quantize} weights. Only a merged export reproduces them."
            )
        return
    tensors = merged(base, result, torch.float32 if kind == "gguf" else dtype)
    if kind == "gguf":
        from finetune.weights.formats.gguf_model import write_gguf

        write_gguf(out, base, tensors, info, gguf_type)
        return
    if kind == "mistral" and is_meta(base.config):
        params_of(base.args)  # refuses Llama 3's RoPE scaling, which mistral-inference would ignore
    require_space(out, sum(lazy.nbytes for lazy in tensors.values()), "the model")
    with atomic(out, folder=True) as folder:
        _write_merged(folder, kind, base, tensors, info)


def _with_scaling(result: Trained, scaling: float | None) -> Trained:
    if scaling and result.info.scaling not in (None, scaling):
        log.warning(
            f"{result.origin} was trained with a scaling of {result.info.scaling:g}, not {scaling:g}."
        )
    return replace(result, info=replace(result.info, scaling=scaling or result.info.scaling))


def merge_files(model: str, adapter: Path, out: Path, scaling: float | None) -> float | None:
    """Merges into one file or into a folder, in the base's format. Returns the scaling that was used."""
    path, place = Path(model), trained.find(adapter)
    if out.suffix in (".pth", ".pt", ".bin"):
        raise UserError(
            f"--dump_ckpt: the output is safetensors, so name it {out.with_suffix('.safetensors')}."
        )
    has_config = any((path.parent / name).exists() for name in ("params.json", "config.json"))
    if path.is_file() and not has_config:  # a bare pair of files, as mistral-finetune takes them
        file = place if place.is_file() else place / "consolidated" / mistral.ADAPTER_FILE
        result, weights = (
            _with_scaling(mistral.read_adapter(file, None), scaling),
            open_tensors(path),
        )
        result.check_shapes(weights, model)
        tensors = merged_tensors(weights, mistral.projection_weights(weights), result)
    else:
        files = locate(str(path.parent) if path.is_file() else model)
        if path.is_file() and path.name not in files.weights:
            kind = "hf" if path.name.startswith(("model", "pytorch_model")) else files.format
            files = replace(files, weights=(path.name,), format=kind)
        base = NativeModel(files)
        result = _with_scaling(trained.read(place, base), scaling)
        result.check_base(base)
        if out.suffix != ".safetensors":
            export(base, result, files.format, out)
            return result.info.scaling
        tensors = (hf if files.format == "hf" else mistral).file_tensors(base, merged(base, result))
    require_space(out, sum(lazy.nbytes for lazy in tensors.values()), "the model")
    with atomic(out) as file:
        write_safetensors(file, tensors)
    return result.info.scaling
