"""Writes a base model and what was trained on it, in any format."""

import json
import shlex
from pathlib import Path

import torch

from finetune.errors import UserError, log
from finetune.files import atomic, require_space
from finetune.tokenizer.files import is_meta
from finetune.weights.base import BaseModel
from finetune.weights.formats import hf, hf_config, mistral, peft_servers, peft_writing
from finetune.weights.formats.hf_tokenizer import write_served
from finetune.weights.lineage import write_notes
from finetune.weights.merge import AdapterInfo, Trained, merged
from finetune.weights.native import NativeModel
from finetune.weights.params import params_of
from finetune.weights.tensors import total_bytes

_WITHOUT_NATIVE = {
    "gguf": "Export with --format hf, and give that folder to llama.cpp's convert_hf_to_gguf.py.",
    "mistral": "Export with --format hf.",
}


def write_in_base_format(
    checkpoint: Path, base: BaseModel, result: Trained, as_adapter: bool
) -> None:
    """Fills the part of a checkpoint that other programs read."""
    if mistral.is_format_of(base):
        _fill_as_mistral(checkpoint, base, result, as_adapter)
    else:
        _fill_as_hf(checkpoint, base, result, as_adapter)


def _fill_as_mistral(
    checkpoint: Path, base: NativeModel, result: Trained, as_adapter: bool
) -> None:
    folder = checkpoint / "consolidated"
    folder.mkdir()
    if as_adapter:
        mistral.write_adapter(folder, base, result, base.dtype)
    else:
        mistral.write_model(folder, base, merged(base, result), result.info)
        write_notes(folder, base, "trained")


def _fill_as_hf(checkpoint: Path, base: BaseModel, result: Trained, as_adapter: bool) -> None:
    folder = checkpoint / ("peft" if as_adapter else "hf")
    folder.mkdir()
    if as_adapter:
        peft_writing.write_adapter(folder, base, result, base.dtype)
        write_served(folder, base.files, result.info)
    else:
        hf.write_model(folder, base, base.config, merged(base, result), result.info)
        write_notes(folder, base, "trained")


def export(
    base: BaseModel,
    result: Trained | None,
    kind: str,
    out: Path,
    dtype: torch.dtype | None = None,
    gguf_type: str = "f16",
) -> None:
    if kind == "peft":
        _export_adapter(base, result, out, dtype)
        return
    info = result.info if result else AdapterInfo()
    origin = result.origin if result else None
    if kind == "hf":
        config = hf_config.config_for(base) if isinstance(base, NativeModel) else base.config
        tensors = merged(base, result, dtype)
        require_space(out, total_bytes(tensors), "the model")
        with atomic(out, folder=True) as folder:
            hf.write_model(folder, base, config, tensors, info, origin)
            write_notes(folder, base, "trained" if result else None)
        return
    if not isinstance(base, NativeModel):
        raise UserError(
            f"--format {kind} is for the native backbone, and {base.files.name} runs on "
            f"transformers'. {_WITHOUT_NATIVE[kind]}"
        )
    if kind == "gguf":
        from finetune.weights.formats.gguf_model import write_gguf  # needs an optional package

        write_gguf(out, base, merged(base, result, torch.float32), info, gguf_type, origin)
        _warn_of_thinking(info)
        return
    if is_meta(base.config):
        params_of(base.args)  # refuses Llama 3's RoPE scaling, which mistral-inference would ignore
    tensors = merged(base, result, dtype)
    require_space(out, total_bytes(tensors), "the model")
    with atomic(out, folder=True) as folder:
        mistral.write_model(folder, base, tensors, info)
        write_notes(folder, base, "trained" if result else None)
    if info.chat_template:
        log.warning(
            "mistral-inference writes chats in Mistral's own format, and this model was trained "
            "with a chat template. Serve it from --format hf."
        )


def _warn_of_thinking(info: AdapterInfo) -> None:
    if "enable_thinking" in info.chat_template_kwargs:
        variable = json.dumps({"enable_thinking": info.chat_template_kwargs["enable_thinking"]})
        log.warning(
            "llama-server sets enable_thinking itself, over the template's default. "
            f"Start it with --chat-template-kwargs {shlex.quote(variable)}."
        )


def _export_adapter(
    base: BaseModel, result: Trained | None, out: Path, dtype: torch.dtype | None
) -> None:
    if result is None:
        raise UserError("--format peft writes an adapter, so it needs --checkpoint.")
    with atomic(out, folder=True) as folder:
        peft_writing.write_adapter(folder, base, result, dtype or base.dtype)
        served = write_served(folder, base.files, result.info, result.origin)
    for warning in peft_servers.warnings_for(out, base, served):
        log.warning(warning)
    if result.info.quantize:
        log.warning(
            f"This adapter was trained on {result.info.quantize} weights. "
            "Only a merged export reproduces them."
        )
