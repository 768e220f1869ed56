"""Writes the config that `init` has chosen or converted."""

from pathlib import Path

from finetune.errors import UserError, log
from finetune.files import atomic, require_new


def require_new_config(path: Path) -> None:
    require_new(path, "--out")
    if path.is_dir():
        raise UserError(f"--out: {path} is a folder. Name a file, such as {path / 'config.yaml'}.")


def write_new_config(path: Path, text: str) -> None:
    with atomic(path, new=True) as partial:
        partial.write_text(text, encoding="utf-8")
    log.info(f"Wrote {path}:\n\n{text}")
