"""Short ways to read and prepare data."""

import json
import re
import shlex
from pathlib import Path

from finetune.config.parsing import config_from
from finetune.data.dataset import Dataset
from finetune.data.diagnostics import statistics
from finetune.data.formats.reading import decoded, read_file
from finetune.data.formats.rows import FileOptions
from finetune.data.records.forms import as_record
from finetune.io.hub import locate
from finetune.tokenizer.opening import open_codec
from tests.support.records import ids_and_masks, parse_record


def prepared(zoo, strict=True, stored=None, **changes):
    if "data" in changes:  # which replaces the evaluation data too
        changes.setdefault("no_eval", None)
    config = config_from(zoo.config("unused", **changes))
    return Dataset.prepare(config, open_codec(locate(config.model_id_or_path)), strict, stored)


def warnings_of(data):
    return "\n".join(statistics(data, 1)["warnings"])


def offered(stop):
    """Each line of flags in a message, as a shell would split it."""
    return [shlex.split(line) for line in str(stop).splitlines() if re.match(r" +--\w", line)]


def records(path, columns=None, **options):
    return [
        as_record(parse_record(decoded(raw), columns or {}))
        for _, raw in read_file(path, FileOptions(columns or {}, **options))
    ]


def without_ids(record):
    for message in record["messages"]:
        message.pop("tool_call_id", None)
        for call in message.get("tool_calls", []):
            del call["id"]
    return record


def share_gpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def tokens_of(zoo, source, **changes):
    data = prepared(zoo, data={"instruct_data": source}, **changes)
    samples = [sample for part in data.train for sample in ids_and_masks(part.samples())]
    return [(tokens.tolist(), targets.tolist()) for tokens, targets in samples]


def local_tokens(zoo, rows):
    Path("local.jsonl").write_bytes(jsonl(rows))
    return tokens_of(zoo, "local.jsonl")
