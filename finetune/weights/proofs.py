"""The start-up proof of a transformers model, made once for a config and the code that runs it."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch
import transformers

import model
from finetune.errors import UserError
from finetune.files import cache_root, read_json, write_json
from model.hf.findings import Findings
from model.hf.proof import prove
from model.hf.stock import Settings


def _key(settings: Settings) -> str:
    facts = [settings, transformers.__version__, torch.__version__]
    digest = hashlib.sha256(json.dumps(facts, default=str).encode())
    for source in sorted(Path(model.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def findings_for(settings: Settings) -> Findings:
    path = cache_root() / "proofs" / f"{_key(settings)}.json"
    with suppress(OSError, UserError, TypeError):  # not there, or damaged
        return Findings(**read_json(path))
    findings = prove(settings)
    with suppress(OSError):  # the next command will only have to wait again
        write_json(path, asdict(findings))
    return findings
