"""Words what became of the original's keys, for the top and the foot of the new config."""

import textwrap

import yaml

from finetune.config.schema import UNSUPPORTED_KEY
from finetune.converting.conversion import Conversion, Outcome
from finetune.converting.original import name_of

_WIDTH = 100


def reasons(conversion: Conversion, outcome: Outcome) -> dict[str, str]:
    """By the original's key."""
    notes = conversion.notes.items()
    return {name_of(path): note.reason for path, note in notes if note.outcome == outcome}


def grouped(by_key: dict[str, str]) -> dict[str, str]:
    """Keys with the same reason, joined."""
    names: dict[str, list[str]] = {}
    for key, reason in by_key.items():
        names.setdefault(reason, []).append(key)
    return {", ".join(keys): reason for reason, keys in names.items()}


def _comment(text: str, first: str = "# ", later: str = "# ") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _listed(title: str, by_key: dict[str, str]) -> list[str]:
    if not by_key:
        return []
    lines = ["", f"# {title}"]
    for keys, reason in grouped(by_key).items():
        lines += _comment(f"{keys}: {reason}", first="# - ", later="#   ")
    return lines


def heading(conversion: Conversion, file_name: str) -> str:
    lines = _comment(
        f"Converted from {conversion.trainer}'s {file_name}, "
        f"with the effective batch that it has on --devices {conversion.devices}."
    )
    if unsupported := reasons(conversion, Outcome.UNSUPPORTED):
        lines += [
            "",
            "# UNSUPPORTED. Without these, the run learns something other than the original would.",
            "# It does not start until you delete this list.",
            yaml.safe_dump(
                {UNSUPPORTED_KEY: unsupported}, sort_keys=False, allow_unicode=True, width=_WIDTH
            ).rstrip(),
        ]
    lines += _listed("These differ here:", reasons(conversion, Outcome.DIFFERS))
    return "\n".join(lines) + "\n\n"


def footing(conversion: Conversion) -> str:
    lines = _listed("These have no effect here:", reasons(conversion, Outcome.NO_EFFECT))
    lines += ["", *_comment("Converted: " + ", ".join(reasons(conversion, Outcome.CONVERTED)))]
    return "\n".join(lines) + "\n"
