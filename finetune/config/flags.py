"""Config keys as command-line flags."""

import argparse
import io
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import MISSING
from typing import Any

from simple_parsing import ArgumentGenerationMode, ArgumentParser, NestedMode
from simple_parsing.wrappers import FieldWrapper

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
_KINDS = dict(keys())
TEMPLATE_KEYS = tuple(f"data.{name}" for name in TEMPLATES)
_LINE_BREAK = re.compile(r"\\(\\?)n")
# Goes before each value, or argparse would take one such as -1e3 for a flag.
_VALUE_MARK = ":"

# Its debug lines quote the command line, which may hold a secret.
logging.getLogger("simple_parsing").setLevel(logging.WARNING)


class _Override(argparse.Action):
    """Keeps the flags in their order, since a later one may replace an earlier one."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        namespace.overrides.append((option_string.removeprefix("--"), values))


class _Help(argparse.RawDescriptionHelpFormatter):
    def start_section(self, heading: str | None) -> None:
        """Drops simple-parsing's headings, which are the names of classes."""
        super().start_section(None)


# A flag only collects its value. It is validated with the rest of the config.
_COLLECT: dict[str, Any] = {"action": _Override, "nargs": "?", "default": argparse.SUPPRESS}


def flag_value(key: str, text: str | None) -> Any:
    accepted = alternatives(_KINDS.get(key))
    if text is None:
        if key in _KINDS and bool not in accepted:
            raise UserError(f"--{key} needs a value.")
        return True
    if key.startswith("data.columns."):  # a column may be named yes, or 2024
        return text
    if key in TEMPLATE_KEYS and text != "null":
        return _LINE_BREAK.sub(lambda match: "\\n" if match[1] else "\n", text)
    is_list = text.startswith("[") and text.endswith("]")
    if str in accepted and text != "null" and not is_list:
        return text
    return parse_yaml(text, f"--{quotable(key)}")


def flag_text(key: str, value: Any) -> str:
    """Returns the text that `flag_value` reads as this value."""
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if key in TEMPLATE_KEYS:
        return value.replace("\\n", "\\\\n").replace("\n", "\\n")
    return value


def reading_flags(flags: Flags) -> Flags:
    """Returns those that say how records are read."""
    reading = [f"data.{key}." for key in READING_KEYS]
    return [(key, value) for key, value in flags if f"{key}.".startswith(tuple(reading))]


def _explanation(flag: FieldWrapper) -> str:
    explanation = f"{flag.help} Takes {describe(flag.type)}."
    has_a_rule = flag.dest.removeprefix("config.") in CHOSEN_BY_RULE
    if flag.field.default not in (MISSING, None, "") and not has_a_rule:
        default = json.dumps(flag.field.default).strip('"')
        explanation += f" Default: {default}."
    return explanation


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        usage=_USAGE,
        description=_DESCRIPTION,
        formatter_class=_Help,
        add_help=False,
        allow_abbrev=False,
        argument_generation_mode=ArgumentGenerationMode.NESTED,
        nested_mode=NestedMode.WITHOUT_ROOT,
    )
    root = parser.add_arguments(Config, dest="config", default=argparse.SUPPRESS)  # type: ignore
    for section in [root, *root.descendants]:
        for flag in section.fields:
            # Set before it derives its own, which fails for a union that holds a strict list.
            flag._arg_options = {**_COLLECT, "metavar": "VALUE", "help": _explanation(flag)}
    return parser


def help_text() -> str:
    text = io.StringIO()
    _parser().print_help(text)
    return text.getvalue().rstrip()


def _unexpected(argument: str) -> UserError:
    name = brief(quotable(argument))
    return UserError(f"Unexpected argument {name}. Overrides are --optim.lr 1e-4.")


def read_flags(arguments: Sequence[str]) -> Flags:
    return [(key, flag_value(key, text)) for key, text in flag_texts(arguments)]


def flag_texts(arguments: Sequence[str]) -> list[tuple[str, str | None]]:
    """Each dotted key that the command line sets, with what follows it."""
    if not arguments:
        return []
    words = []
    other_keys = set()
    for argument in arguments:
        flag, equals, text = argument.partition("=")
        if flag == "--":
            raise _unexpected(flag)
        if not flag.startswith("--"):
            words.append(_VALUE_MARK + argument)
            continue
        key = flag.removeprefix("--").replace("-", "_")
        words.append(f"--{key}")
        if equals:
            words.append(_VALUE_MARK + text)
        if key not in _KINDS:
            other_keys.add(key)

    parser = _parser()
    for key in other_keys:  # a whole section, a column's name, or a mistake for validation to name
        parser.add_argument(f"--{key}", **_COLLECT)
    parsed, stray = parser.parse_known_args(words, argparse.Namespace(overrides=[]))
    if stray:
        raise _unexpected(stray[0].removeprefix(_VALUE_MARK))
    return [(key, marked and marked.removeprefix(_VALUE_MARK)) for key, marked in parsed.overrides]
