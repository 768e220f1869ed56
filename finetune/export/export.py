"""Writes a base model and what was trained on it, in any format, and says how to serve it."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from finetune.errors import UserError, log
from finetune.export import hf, peft_adapter
from finetune.export.hf_tokenizer import write_served
from finetune.export.model_card import WITH_IMAGES
from finetune.io.files import atomic, read_json, require_space
from finetune.tokenizer.files import is_meta, mistral_tokenizer_file
from finetune.tokenizer.image_processor import has_image_processor
from finetune.weights import mistral, privacy, provenance
from finetune.weights.base import BaseModel
from finetune.weights.lineage import write_notes, write_provenance
from finetune.weights.merge import AdapterInfo, Provenance, Trained, merged
from finetune.weights.native import NativeModel
from finetune.weights.params import params_of
from finetune.weights.peft_layout import has_multimodal_hf_config
from finetune.weights.served import (
    GENERATION_FILE,
    TEMPLATE_FILE,
    ServingConfig,
    listed_stop_tokens,
    open_served,
)
from finetune.weights.tensors import total_bytes


@contextmanager
def new_export(out: Path) -> Iterator[Path]:
    """Yields a folder to fill, which then appears at `out` atomically, without local paths."""
    with atomic(out, folder=True) as folder:
        yield folder
        privacy.remove_paths(folder)


def write_in_base_format(
    checkpoint: Path, base: BaseModel, trained: Trained, as_adapter: bool
) -> None:
    """Writes the part of a checkpoint that other programs read, in the base's file format."""
    if mistral.is_format_of(base):
        folder = checkpoint / "consolidated"
        folder.mkdir()
        if as_adapter:
            mistral.write_adapter(folder, base, trained, base.dtype)
        else:
            mistral.write_model(folder, base, merged(base, trained), trained.info)
    elif as_adapter:
        if peft_adapter.has_dora_on_experts(trained.tensors):
            return
        folder = checkpoint / "peft"
        folder.mkdir()
        peft_adapter.write_adapter(folder, base, trained, base.dtype)
        write_served(folder, base.files, trained.info)
        write_provenance(folder, trained.provenance)
    else:
        folder = checkpoint / "hf"
        folder.mkdir()
        tensors = merged(base, trained)
        hf.write_model(
            folder, base, base.config, tensors, trained.info, provenance=trained.provenance
        )
    if not as_adapter:
        write_notes(folder, base, "trained", trained.provenance)
    privacy.remove_paths(folder)


def require_exportable(base: BaseModel, trained: Trained | None, kind: str) -> None:
    if not (
        trained and trained.info.fingerprint
    ):  # a run of ours exports the tokenizer that it used
        mistral_tokenizer_file(base.files, quiet=False)
    if kind == "peft" and trained is None:
        raise UserError("--format peft writes an adapter, so it needs --checkpoint.")
    if kind == "peft" and trained:
        peft_adapter.require_adapter(trained)
    if kind == "mistral" and not isinstance(base, NativeModel):
        raise UserError(
            f"--format mistral is for the native backbone, and {base.files.name} runs on "
            "transformers'. Export with --format hf."
        )
    if kind not in WITH_IMAGES and trained and trained.changes_tower(base):
        raise UserError(
            f"--format {kind} holds only the language model, and {trained.origin} has a trained "
            "vision or audio tower too. Export with --format hf. llama.cpp's "
            "convert_hf_to_gguf.py takes that folder, and with --mmproj writes its tower."
        )


def export(
    base: BaseModel,
    trained: Trained | None,
    kind: str,
    out: Path,
    dtype: torch.dtype | None = None,
    gguf_type: str = "f16",
    title: str | None = None,
) -> None:
    """Writes format `kind` to `out`. GGUF's `title` defaults to the hub base's, or the family."""
    require_exportable(base, trained, kind)
    made_by = provenance.of_export(base, trained)
    if kind not in WITH_IMAGES and has_image_processor(base.files):
        _say_that_it_takes_no_images(kind, trained)
    if kind == "peft":
        assert trained
        _export_adapter(base, replace(trained, provenance=made_by), out, dtype)
    elif kind == "hf":
        _export_hf(base, trained, out, dtype, made_by)
    elif kind == "mistral":
        assert isinstance(base, NativeModel)
        _export_mistral(base, trained, out, dtype, made_by)
    else:
        _export_gguf(base, trained, kind, out, gguf_type, title, made_by)


def _say_that_it_takes_no_images(kind: str, trained: Trained | None) -> None:
    message = f"--format {kind} holds only the language model, so this export can't see images."
    if not (trained and trained.info.processor_digest):
        log.info(message)
        return
    remedy = "Export with --format hf."
    if kind == "gguf":
        remedy = (
            "Its tower is still the base's, so give llama.cpp the base's file as --mmproj. "
            "llama.cpp prepares images in its own way, whatever processor_kwargs says."
        )
    log.warning(f"The run trained on images, but {message} {remedy}")


def _export_hf(
    base: BaseModel,
    trained: Trained | None,
    out: Path,
    dtype: torch.dtype | None,
    made_by: Provenance | None,
) -> None:
    info = trained.info if trained else AdapterInfo()
    origin = trained.origin if trained else None
    config = hf.config_for(base) if isinstance(base, NativeModel) else base.config
    tensors = merged(base, trained, dtype)
    require_space(out, total_bytes(tensors), "the model")
    with new_export(out) as folder:
        towers = trained.towers if trained else None
        hf.write_model(folder, base, config, tensors, info, origin, made_by, towers)
        write_notes(folder, base, "trained" if trained else None, made_by)


def _export_mistral(
    base: NativeModel,
    trained: Trained | None,
    out: Path,
    dtype: torch.dtype | None,
    made_by: Provenance | None,
) -> None:
    info = trained.info if trained else AdapterInfo()
    if is_meta(base.config):
        params_of(base.args)  # refuses Llama 3's RoPE scaling, which mistral-inference would ignore
    tensors = merged(base, trained, dtype)
    require_space(out, total_bytes(tensors), "the model")
    with new_export(out) as folder:
        mistral.write_model(folder, base, tensors, info)
        write_notes(folder, base, "trained" if trained else None, made_by)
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
    trained: Trained | None,
    kind: str,
    out: Path,
    gguf_type: str,
    title: str | None,
    made_by: Provenance | None,
) -> None:
    """Writes a GGUF file, or for Ollama a folder with that file and its Modelfile."""
    # These need an optional package.
    from finetune.export.gguf.writing import GgufModel, architecture_of
    from finetune.export.ollama.modelfile import GGUF_FILE, MODELFILE, modelfile

    base_name, _ = privacy.hub_base(base, made_by)
    family = base.family if isinstance(base, NativeModel) else base.config["model_type"]
    title = title or Path(base_name or family).name
    architecture = architecture_of(base)
    served = _served(base, trained)
    model = GgufModel(base, trained, architecture, served, title, provenance.as_metadata(made_by))
    if kind == "gguf":
        model.write(out, gguf_type)
        return
    text = modelfile(base, architecture, served, trained, made_by)
    with new_export(out) as folder:
        model.write(folder / GGUF_FILE, gguf_type)
        (folder / MODELFILE).write_text(text, encoding="utf-8")
        write_provenance(folder, made_by)


def _served(base: BaseModel, trained: Trained | None) -> ServingConfig:
    if trained is None:
        return open_served(base.files, AdapterInfo())
    return open_served(base.files, trained.info, trained.origin)


def _export_adapter(
    base: BaseModel, trained: Trained, out: Path, dtype: torch.dtype | None
) -> None:
    if obstacle := peft_adapter.obstacle(base, trained.tensors):
        log.warning(obstacle)
    with new_export(out) as folder:
        peft_adapter.write_adapter(folder, base, trained, dtype or base.dtype)
        write_served(folder, base.files, trained.info, trained.origin)
        write_provenance(folder, trained.provenance)
    if trained.info.quantize:
        log.warning(
            f"This adapter was trained on {trained.info.quantize} weights. "
            "Only a merged export reproduces them."
        )


def how_to_use(
    kind: str, files: Path, out: Path, base: BaseModel, trained: Trained | None
) -> list[str]:
    """Returns how to load and serve the export in `files`, which its user will have at `out`."""
    place = str(out)
    if kind == "peft":
        assert trained
        return _how_to_use_adapter(files, out, base, trained)
    if kind == "hf":
        return [
            f"To load it: transformers.{base.auto_class}.from_pretrained({place!r})",
            _serving("vllm", "serve", place),
        ]
    if kind == "mistral":
        formats = ("--tokenizer-mode", "--config-format", "--load-format")
        return [
            f"To load it: mistral_inference.transformer.Transformer.from_folder({place!r})",
            _serving("vllm", "serve", place, *(f"{flag}=mistral" for flag in formats)),
        ]
    if kind == "ollama":
        create = shlex.join(["ollama", "create", "NAME", "-f", str(out / "Modelfile")])
        return [f"To serve it: {create} && ollama run NAME"]
    flags = []
    template = _served(base, trained).default_template()
    if template and template.switch_that_is_off == "enable_thinking":  # llama-server turns it on
        flags = ["--chat-template-kwargs", json.dumps({"enable_thinking": False})]
    return [
        f"To load it: llama_cpp.Llama({place!r})",
        _serving("llama-server", "--model", place, *flags),
    ]


def _serving(*command: str) -> str:
    return f"To serve it: {shlex.join(command)}"


def _how_to_use_adapter(files: Path, out: Path, base: BaseModel, trained: Trained) -> list[str]:
    loader = "AutoModelForImageTextToText" if has_multimodal_hf_config(base) else base.auto_class
    model = base.files.name
    commit = base.files.commit if base.files.on_hub else None
    revision = f", revision={commit!r}" if commit else ""
    lines = [
        "To load it: peft.PeftModel.from_pretrained("
        f"transformers.{loader}.from_pretrained({model!r}{revision}), {str(out)!r})"
    ]
    if size := base.table_changes.get("vocab_size"):
        lines.append(f"Call the base's resize_token_embeddings({size}) first.")
    if trained.info.processor_kwargs:
        lines.append(f"Open the processor from {out} too, which has the run's processor_kwargs.")
    if peft_adapter.obstacle(base, trained.tensors):
        merge = ["finetune", "export", "--checkpoint", str(out), "--format", "hf", "--out", "DIR"]
        return [*lines, f"To serve it: {shlex.join(merge)} && vllm serve DIR"]
    flags = ["--revision", commit] if commit else []
    flags += peft_adapter.vllm_flags(base, files, out)
    info = trained.info
    has_custom_template = info.chat_template or info.chat_template_kwargs or info.system_prompt
    if info.processor_kwargs:
        flags += ["--mm-processor-kwargs", json.dumps(info.processor_kwargs)]
    if has_custom_template and (files / TEMPLATE_FILE).exists():
        flags += ["--chat-template", str(out / TEMPLATE_FILE)]
    if info.chat_template and (files / GENERATION_FILE).exists():
        stops = listed_stop_tokens(read_json(files / GENERATION_FILE))
        lines.append(f"vLLM and SGLang stop at the base's tokens, so send stop_token_ids {stops}.")
    return [*lines, _serving("vllm", "serve", model, *flags)]
