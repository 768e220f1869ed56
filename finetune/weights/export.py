"""Writes a base model and what was trained on it, in any format."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from finetune.errors import UserError, log
from finetune.files import atomic, require_space
from finetune.tokenizer.files import is_meta, mistral_tokenizer_file
from finetune.weights import privacy, provenance
from finetune.weights.base import BaseModel
from finetune.weights.formats import hf, hf_config, mistral, peft_servers, peft_writing
from finetune.weights.formats.hf_tokenizer import write_served
from finetune.weights.formats.served import open_served
from finetune.weights.lineage import write_notes, write_provenance
from finetune.weights.merge import AdapterInfo, Provenance, Trained, merged
from finetune.weights.native import NativeModel
from finetune.weights.params import params_of
from finetune.weights.tensors import total_bytes


@contextmanager
def new_export(out: Path) -> Iterator[Path]:
    """Gives a folder to fill, which appears at `out` whole and without this machine's paths."""
    with atomic(out, folder=True) as folder:
        yield folder
        privacy.remove_paths(folder)


def write_in_base_format(
    checkpoint: Path, base: BaseModel, result: Trained, as_adapter: bool
) -> None:
    """Fills the part of a checkpoint that other programs read."""
    if mistral.is_format_of(base):
        _fill_as_mistral(checkpoint, base, result, as_adapter)
    elif not as_adapter or not peft_writing.has_dora_on_experts(result.tensors):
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
        write_notes(folder, base, "trained", result.provenance)
    privacy.remove_paths(folder)


def _fill_as_hf(checkpoint: Path, base: BaseModel, result: Trained, as_adapter: bool) -> None:
    folder = checkpoint / ("peft" if as_adapter else "hf")
    folder.mkdir()
    if as_adapter:
        peft_writing.write_adapter(folder, base, result, base.dtype)
        write_served(folder, base.files, result.info)
        write_provenance(folder, result.provenance)
    else:
        tensors = merged(base, result)
        hf.write_model(
            folder, base, base.config, tensors, result.info, provenance=result.provenance
        )
        write_notes(folder, base, "trained", result.provenance)
    privacy.remove_paths(folder)


def require_exportable(base: BaseModel, result: Trained | None, kind: str) -> None:
    if not (result and result.info.fingerprint):  # a run of ours exports the tokenizer that it used
        mistral_tokenizer_file(base.files, quiet=False)
    if kind == "peft" and result is None:
        raise UserError("--format peft writes an adapter, so it needs --checkpoint.")
    if kind == "peft" and result:
        peft_writing.require_adapter(result)
    if kind == "mistral" and not isinstance(base, NativeModel):
        raise UserError(
            f"--format mistral is for the native backbone, and {base.files.name} runs on "
            "transformers'. Export with --format hf."
        )


def export(
    base: BaseModel,
    result: Trained | None,
    kind: str,
    out: Path,
    dtype: torch.dtype | None = None,
    gguf_type: str = "f16",
    title: str | None = None,
) -> None:
    """`title` is the model's name in GGUF. Without one, it is a hub base's, or the family."""
    require_exportable(base, result, kind)
    made_by = provenance.of_export(base, result)
    if kind == "peft":
        assert result
        _export_adapter(base, replace(result, provenance=made_by), out, dtype)
    elif kind == "hf":
        _export_hf(base, result, out, dtype, made_by)
    elif kind == "mistral":
        assert isinstance(base, NativeModel)
        _export_mistral(base, result, out, dtype, made_by)
    else:
        base_name, _ = privacy.hub_base(base, made_by)
        family = base.family if isinstance(base, NativeModel) else base.config["model_type"]
        title = title or Path(base_name or family).name
        _export_gguf(base, result, kind, out, gguf_type, title, made_by)


def _export_hf(
    base: BaseModel,
    result: Trained | None,
    out: Path,
    dtype: torch.dtype | None,
    made_by: Provenance | None,
) -> None:
    info = result.info if result else AdapterInfo()
    origin = result.origin if result else None
    config = hf_config.config_for(base) if isinstance(base, NativeModel) else base.config
    tensors = merged(base, result, dtype)
    require_space(out, total_bytes(tensors), "the model")
    with new_export(out) as folder:
        towers = result.towers if result else None
        hf.write_model(folder, base, config, tensors, info, origin, made_by, towers)
        write_notes(folder, base, "trained" if result else None, made_by)


def _export_mistral(
    base: NativeModel,
    result: Trained | None,
    out: Path,
    dtype: torch.dtype | None,
    made_by: Provenance | None,
) -> None:
    info = result.info if result else AdapterInfo()
    if is_meta(base.config):
        params_of(base.args)  # refuses Llama 3's RoPE scaling, which mistral-inference would ignore
    tensors = merged(base, result, dtype)
    require_space(out, total_bytes(tensors), "the model")
    with new_export(out) as folder:
        mistral.write_model(folder, base, tensors, info)
        write_notes(folder, base, "trained" if result else None, made_by)
    if info.chat_template:
        log.warning(
            "mistral-inference writes chats in Mistral's own format, and this model was trained "
            "with a chat template. Serve it from --format hf."
        )
    elif info.system_prompt:
        log.warning(
            "Mistral's format has no place for a default system prompt, so send the run's own "
            "with every request. Or serve it from --format hf, which has it."
        )


def _export_gguf(
    base: BaseModel,
    result: Trained | None,
    kind: str,
    out: Path,
    gguf_type: str,
    title: str,
    made_by: Provenance | None,
) -> None:
    """As a file, or for Ollama in a folder with its Modelfile."""
    # These need an optional package.
    from finetune.weights.formats.gguf.writing import GgufModel, architecture_of
    from finetune.weights.formats.ollama.modelfile import GGUF_FILE, MODELFILE, modelfile

    architecture = architecture_of(base)
    info = result.info if result else AdapterInfo()
    served = open_served(base.files, info, result.origin if result else None)
    model = GgufModel(base, result, architecture, served, title, provenance.as_metadata(made_by))
    if kind == "gguf":
        model.write(out, gguf_type)
        return
    text = modelfile(base, architecture, served, result, made_by)
    with new_export(out) as folder:
        model.write(folder / GGUF_FILE, gguf_type)
        (folder / MODELFILE).write_text(text, encoding="utf-8")
        write_provenance(folder, made_by)


def _export_adapter(base: BaseModel, result: Trained, out: Path, dtype: torch.dtype | None) -> None:
    if obstacle := peft_servers.obstacle(base, result.tensors):
        log.warning(obstacle)
    with new_export(out) as folder:
        peft_writing.write_adapter(folder, base, result, dtype or base.dtype)
        write_served(folder, base.files, result.info, result.origin)
        write_provenance(folder, result.provenance)
    if result.info.quantize:
        log.warning(
            f"This adapter was trained on {result.info.quantize} weights. "
            "Only a merged export reproduces them."
        )
