"""Says how an export is served, and what loads it."""

import json
import shlex
from datetime import date
from pathlib import Path

from finetune.files import read_json
from finetune.tokenizer.template import Template
from finetune.weights.base import BaseModel
from finetune.weights.formats import peft_servers
from finetune.weights.formats.chat_templates import TEMPLATE_FILE
from finetune.weights.formats.peft_names import has_wrapped_twin
from finetune.weights.formats.served import GENERATION_FILE, listed_stop_tokens, open_served
from finetune.weights.merge import AdapterInfo, Trained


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
    if peft_servers.obstacle(base, trained.tensors):
        merge = ["finetune", "export", "--checkpoint", str(out), "--format", "hf", "--out", "DIR"]
        return [*lines, f"To serve it: {shlex.join(merge)} && vllm serve DIR"]
    flags = ["--revision", commit] if commit else []
    flags += peft_servers.vllm_flags(base, files, out)
    info = trained.info
    has_own_template = info.chat_template or info.chat_template_kwargs or info.system_prompt
    if has_own_template and (files / TEMPLATE_FILE).exists():
        flags += ["--chat-template", str(out / TEMPLATE_FILE)]
    if info.chat_template and (files / GENERATION_FILE).exists():
        stops = listed_stop_tokens(read_json(files / GENERATION_FILE))
        lines.append(f"vLLM and SGLang stop at the base's tokens, so send stop_token_ids {stops}.")
    return [*lines, _serving("vllm", "serve", model, *flags)]
