"""Puts the trained chat template in every place where a runtime looks for one."""

import json
import shutil
from datetime import date
from pathlib import Path
from typing import Any

from finetune.files import read_json, write_json
from finetune.tokenizer.conversation import Message
from finetune.tokenizer.files import TEMPLATES_FOLDER
from finetune.tokenizer.template import Template, by_name
from finetune.tokenizer.template_kwargs import names_in

Templates = dict[str, str]  # by name: "default", and perhaps others such as "tool_use"

TEMPLATE_FILE = "chat_template.jinja"
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")


def _literal(value: Any) -> str:
    """In the Jinja that both transformers and llama.cpp read."""
    if value is None:
        return "none"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_literal(item) for item in value) + "]"
    if isinstance(value, dict):
        pairs = [f"{_literal(key)}: {_literal(item)}" for key, item in value.items()]
        return "{ " + ", ".join(pairs) + " }"
    return json.dumps(value, ensure_ascii=False, default=str)


def with_defaults(template: str, variables: dict[str, Any], system: str | None = None) -> str:
    """Returns a template that defaults to these values, and to this system prompt."""
    read = names_in([template])
    lines = []
    for name, value in variables.items():
        if name in read and name.isidentifier():
            assignment = f"{{% set {name} = {_literal(value)} %}}"
            # Chat templates are rendered with trim_blocks, which drops this line's end.
            lines.append(f"{{% if {name} is not defined %}}{assignment}{{% endif %}}\n")
    if system:
        # In the form that this template reads, which may be a list of parts.
        first = Template(template, {}, date.today(), "the model").messages(
            [Message("system", system)]
        )
        has_none = 'messages and messages[0]["role"] not in ["system", "developer"]'
        assignment = f"{{% set messages = {_literal(first)} + messages %}}"
        lines.append(f"{{% if {has_none} %}}{assignment}{{% endif %}}\n")
    opening = "".join(lines)
    return opening + template.removeprefix(opening)


def as_listed(templates: Templates) -> str | list[dict[str, str]]:
    """As tokenizer_config.json and GGUF hold them."""
    if list(templates) == ["default"]:
        return templates["default"]
    return [{"name": name, "template": source} for name, source in templates.items()]


def write_templates(folder: Path, templates: Templates) -> None:
    """Replaces whatever templates the folder's files hold."""
    if not templates:
        return
    shutil.rmtree(folder / TEMPLATES_FOLDER, ignore_errors=True)  # it would outrank the config's
    listed = as_listed(templates)
    if isinstance(listed, str):
        (folder / TEMPLATE_FILE).write_text(listed, encoding="utf-8")
    else:
        (folder / TEMPLATE_FILE).unlink(missing_ok=True)  # it would hide the others
    config = folder / "tokenizer_config.json"
    if config.exists():
        write_json(config, read_json(config) | {"chat_template": listed})
    for name in _PROCESSOR_FILES:
        content = read_json(folder / name) if (folder / name).exists() else {}
        if "chat_template" in content and "default" in templates:
            write_json(folder / name, content | {"chat_template": templates["default"]})


def templates_in(folder: Path) -> Templates:
    """Returns a folder's templates, which are looked for in transformers' order."""
    paths = {path.stem: path for path in sorted((folder / TEMPLATES_FOLDER).glob("*.jinja"))}
    if (folder / TEMPLATE_FILE).exists():
        paths = {"default": folder / TEMPLATE_FILE} | paths
    if paths:
        return {name: path.read_text(encoding="utf-8") for name, path in paths.items()}
    for name in ("tokenizer_config.json", "chat_template.json"):
        listed = read_json(folder / name).get("chat_template") if (folder / name).exists() else None
        if isinstance(listed, list):
            listed = {entry["name"]: entry["template"] for entry in listed}
        if templates := by_name(listed):
            return templates
    return {}
