"""Accounts for every key that a trainer's converter has not. An unknown one is unsupported."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from finetune.config.values import as_switch
from finetune.converting.conversion import Conversion, Note, Outcome
from finetune.converting.original import KeyPath

# Reasons that the trainers' tables share.
SPEED = "shardtune chooses its own kernels, loading and use of memory"
LAYOUT = "shardtune shards by itself; see the parallel keys"
LOGGING = "only for logs; see the wandb and mlflow keys"
SAVING = "only for saving or uploading; see the ckpt keys and `finetune export`"
EVALUATING = "only for how evaluation is run"
LOADING = "the model's own files say how it is loaded, and none of its code is run"
SECRET = "secrets are never copied; set HF_TOKEN or WANDB_API_KEY"
IMAGES = "images, audio and video are not trained on"
NEW_TOKENS = "tokens are not added in a run; use `finetune extend-model-vocab` first"
ADAPTERS = "shardtune has plain LoRA, rsLoRA and DoRA, of one rank, on a plain start"
OPTIMIZERS = "shardtune has only AdamW, with one rate for all adapters"
OBJECTIVES = "shardtune does not have this loss"
SELECTION = "shardtune trains on the records as they are; prepare them in the data"

_SECRETS = "*hub_token *auth_token hf_token token *.token *api_key *_secret *password *webhook_url"


@dataclass(frozen=True)
class Known:
    """Patterns of dotted keys without list positions, separated by spaces, under their reason."""

    harmless: dict[str, str]  # whatever their value
    lacking: dict[str, str]  # unless they are false, zero or empty
    usual: dict[str, tuple[Any, ...]]  # by key, the values that ask for what shardtune does anyway


def account_for_the_rest(conversion: Conversion, values: Any, tables: list[Known]) -> None:
    for name, value in values.items():
        _account(conversion, (name,), value, tables)


def _account(conversion: Conversion, path: KeyPath, value: Any, tables: list[Known]) -> None:
    if path in conversion.notes:
        return
    note = _known(path, as_switch(value), tables)
    parts = _parts(value)
    if note is None and parts:
        for name, part in parts:
            _account(conversion, (*path, name), part, tables)
        return
    unknown = Note(Outcome.UNSUPPORTED, "not known to the converter, so it may change the result")
    conversion.note(path, note or unknown)


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return list(enumerate(value))
    return []


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


def _known(path: KeyPath, value: Any, tables: list[Known]) -> Note | None:
    key = ".".join(part for part in path if isinstance(part, str))
    if value in (None, "", [], {}):
        return Note(Outcome.NO_EFFECT, "empty")
    if _matches(key, _SECRETS):
        return Note(Outcome.NO_EFFECT, SECRET)
    for table in tables:
        if value in table.usual.get(key, ()):
            return Note(Outcome.NO_EFFECT, "shardtune does so anyway")
        if key in table.usual:
            usual = " or ".join(str(own).lower() for own in table.usual[key])
            return Note(Outcome.UNSUPPORTED, f"only {usual} is supported")
        for reason, patterns in table.lacking.items():
            if _matches(key, patterns) and value:
                return Note(Outcome.UNSUPPORTED, reason)
            if _matches(key, patterns):
                return Note(Outcome.NO_EFFECT, "turned off")
        for reason, patterns in table.harmless.items():
            if _matches(key, patterns):
                return Note(Outcome.NO_EFFECT, reason)
    return None
