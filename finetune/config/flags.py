"""Config keys as command-line flags."""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from simple_parsing.docstring import get_attribute_docstring

from finetune.config.schema import CHOSEN_BY_RULE, Config, keys
from finetune.config.secrets import quotable
from finetune.config.sections import READING_KEYS, TEMPLATES
from finetune.config.values import alternatives, describe
from finetune.config.yaml_text import parse_yaml
from finetune.errors import UserError, brief

Flags = Sequence[tuple[str, Any]]  # dotted keys with their values, in the order given

_USAGE = """finetune train --model MODEL --data SOURCE [--devices N|all] [--key value ...]
       finetune train CONFIG [--devices N|all] [--key value ...]
       torchrun --nproc-per-node N -m finetune.train CONFIG [--key value ...]"""
_DESCRIPTION = """\
Fine-tunes the model that the YAML file CONFIG describes. Running it again resumes.
With --model and --data, it first writes a config that suits them into the run folder.
--general_data SOURCE is mixed into that data, against forgetting.
--devices starts a rank on each of so many devices.
Any key can be overridden, as in --optim.lr 1e-4. docs/reference.md says more."""
KEY_TYPES = dict(keys())
TEMPLATE_KEYS = tuple(f"data.{name}" for name in TEMPLATES)
HOSTS_KEY = "data.image_hosts"
_LINE_BREAK = re.compile(r"\\(\\?)n")


def flag_value(key: str, text: str | None) -> Any:
    """Returns the value that a flag's text stands for. A switch without any text is true."""
    accepted = alternatives(KEY_TYPES.get(key))
    if text is None:
        if key in KEY_TYPES and bool not in accepted:
            raise UserError(f"--{key} needs a value.")
        return True
    if key.startswith("data.columns."):  # a column may be named yes, or 2024
        return text
    if key in TEMPLATE_KEYS and text != "null":
        return with_line_breaks(text)
    is_list = text.startswith("[") and text.endswith("]")
    is_text = str in accepted or key == HOSTS_KEY  # in YAML, a pattern's * would be an alias
    if is_text and text != "null" and not is_list:
        return text
    return parse_yaml(text, f"--{quotable(key)}")


def with_line_breaks(text: str) -> str:
    """Returns a flag's text with a line break for each backslash-n that is not escaped itself."""
    return _LINE_BREAK.sub(lambda match: "\\n" if match[1] else "\n", text)


def flag_text(key: str, value: Any) -> str:
    """Returns the text that `flag_value` reads as this value."""
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if key in TEMPLATE_KEYS:
        return value.replace("\\n", "\\\\n").replace("\n", "\\n")
    return value


def reading_flags(flags: Flags) -> Flags:
    """Returns the flags that say how records are read."""
    reading = [f"data.{key}." for key in READING_KEYS]
    return [(key, value) for key, value in flags if f"{key}.".startswith(tuple(reading))]


def read_flags(arguments: Sequence[str]) -> Flags:
    return [(key, flag_value(key, text)) for key, text in flag_texts(arguments)]


def flag_texts(arguments: Sequence[str]) -> list[tuple[str, str | None]]:
    """Returns each dotted key that the command line sets, in order, with the text of its value.

    Unlike argparse, it takes -1e3 for a value, and leaves unknown keys for validation to name.
    """
    texts: list[tuple[str, str | None]] = []
    for argument in arguments:
        flag, equals, text = argument.partition("=")
        if flag.startswith("--") and flag != "--":
            texts.append((flag.removeprefix("--").replace("-", "_"), text if equals else None))
        elif flag != "--" and texts and texts[-1][1] is None:
            texts[-1] = (texts[-1][0], argument)
        else:
            name = brief(quotable(argument))
            raise UserError(f"Unexpected argument {name}. Overrides are --optim.lr 1e-4.")
    return texts


def help_text() -> str:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        usage=_USAGE, description=_DESCRIPTION, formatter_class=formatter, add_help=False
    )
    _add_help(parser, Config)
    return parser.format_help().rstrip()


def _add_help(parser: argparse.ArgumentParser, section: Any, prefix: str = "") -> None:
    """Adds a group for the section and for each one within it, from their docstrings."""
    group = parser.add_argument_group(description=section.__doc__)
    for field in fields(section):
        key = prefix + field.name
        if is_dataclass(field.type):
            _add_help(parser, field.type, f"{key}.")
        elif key in KEY_TYPES:
            docstring = get_attribute_docstring(section, field.name).help_string
            text = f"{docstring} Takes {describe(field.type)}."
            if field.default not in (MISSING, None, "") and key not in CHOSEN_BY_RULE:
                text += " Default: " + json.dumps(field.default).strip('"') + "."
            group.add_argument(f"--{key}", nargs="?", metavar="VALUE", help=text)
