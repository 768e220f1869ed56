"""Writes a base model and what was trained on it, in any format, and says how to serve it."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path

import torch

from finetune.errors import UserError, log
from finetune.export import hf, peft_adapter
from finetune.export.hf_tokenizer import write_served
from finetune.io.files import atomic, read_json, require_space
from finetune.tokenizer.files import is_meta, mistral_tokenizer_file
from finetune.tokenizer.template import Template
from finetune.weights import mistral, privacy, provenance
from finetune.weights.base import BaseModel
from finetune.weights.lineage import write_notes, write_provenance
from finetune.weights.merge import AdapterInfo, Provenance, Trained, merged
from finetune.weights.native import NativeModel
from finetune.weights.params import params_of
from finetune.weights.peft_layout import has_wrapped_twin
from finetune.weights.served import GENERATION_FILE, TEMPLATE_FILE, listed_stop_tokens, open_served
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
    elif not as_adapter or not peft_adapter.has_dora_on_experts(result.tensors):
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
        peft_adapter.write_adapter(folder, base, result, base.dtype)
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
        peft_adapter.require_adapter(result)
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
    config = hf.config_for(base) if isinstance(base, NativeModel) else base.config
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
    from finetune.export.gguf.writing import GgufModel, architecture_of
    from finetune.export.ollama.modelfile import GGUF_FILE, MODELFILE, modelfile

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
    if obstacle := peft_adapter.obstacle(base, result.tensors):
        log.warning(obstacle)
    with new_export(out) as folder:
        peft_adapter.write_adapter(folder, base, result, dtype or base.dtype)
        write_served(folder, base.files, result.info, result.origin)
        write_provenance(folder, result.provenance)
    if result.info.quantize:
        log.warning(
            f"This adapter was trained on {result.info.quantize} weights. "
            "Only a merged export reproduces them."
        )


def how_to_use(
    kind: str, files: Path, out: Path, base: BaseModel, trained: Trained | None
) -> list[str]:
    """Returns the lines that end an export. It lies in `files`, and its user has it in `out`."""
    place = str(out)
    loader = "AutoModelForImageTextToText" if has_wrapped_twin(base) else base.stock_class
    if kind == "peft":
        assert trained
        return _of_an_adapter(files, out, base, trained, loader)
    if kind == "hf":
        return [
            f"To load it: transformers.{base.stock_class}.from_pretrained({place!r})",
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
    if _was_trained_without_thinking(base, trained):  # llama-server would turn it on
        flags = ["--chat-template-kwargs", json.dumps({"enable_thinking": False})]
    return [
        f"To load it: llama_cpp.Llama({place!r})",
        _serving("llama-server", "--model", place, *flags),
    ]


def _was_trained_without_thinking(base: BaseModel, trained: Trained | None) -> bool:
    """Says whether the template has the switch enable_thinking, and it is off unless it is set."""
    info = trained.info if trained else AdapterInfo()
    served = open_served(base.files, info, trained.origin if trained else None)
    if "default" not in served.templates:
        return False
    variables = served.tokenizer.special_tokens_map
    template = Template(served.templates["default"], variables, date.today(), "the model")
    return template.switch_that_is_off == "enable_thinking"


def _serving(*command: str) -> str:
    return f"To serve it: {shlex.join(command)}"


def _of_an_adapter(
    files: Path, out: Path, base: BaseModel, trained: Trained, loader: str
) -> list[str]:
    model = base.files.name
    commit = base.files.commit if base.files.on_hub else None
    revision = f", revision={commit!r}" if commit else ""
    lines = [
        "To load it: peft.PeftModel.from_pretrained("
        f"transformers.{loader}.from_pretrained({model!r}{revision}), {str(out)!r})"
    ]
    if size := base.table_changes.get("vocab_size"):
        lines.append(f"Call the base's resize_token_embeddings({size}) first.")
    if peft_adapter.obstacle(base, trained.tensors):
        merge = ["finetune", "export", "--checkpoint", str(out), "--format", "hf", "--out", "DIR"]
        return [*lines, f"To serve it: {shlex.join(merge)} && vllm serve DIR"]
    flags = ["--revision", commit] if commit else []
    flags += peft_adapter.vllm_flags(base, files, out)
    info = trained.info
    has_own_template = info.chat_template or info.chat_template_kwargs or info.system_prompt
    if has_own_template and (files / TEMPLATE_FILE).exists():
        flags += ["--chat-template", str(out / TEMPLATE_FILE)]
    if info.chat_template and (files / GENERATION_FILE).exists():
        stops = listed_stop_tokens(read_json(files / GENERATION_FILE))
        lines.append(f"vLLM and SGLang stop at the base's tokens, so send stop_token_ids {stops}.")
    return [*lines, _serving("vllm", "serve", model, *flags)]
