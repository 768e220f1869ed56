"""Writes learned tokens into Mistral's own tokenizer files, which rank tokens and not merges."""

import base64
from pathlib import Path

import numpy as np

from finetune.errors import need
from finetune.files import read_json, write_json
from finetune.tokenizer.spelling import bytes_of


def write_with_tokens(source: Path, folder: Path, tokens: list[str]) -> None:
    if source.suffix == ".json":
        _write_tekken(source, folder / "tekken.json", tokens)
    else:
        version = source.name.rpartition(".model")[2] or ".v1"
        _write_sentencepiece(source, folder / f"tokenizer.model{version}", tokens)


def _write_tekken(source: Path, out: Path, tokens: list[str]) -> None:
    content = read_json(source)
    config = content["config"]
    # The file lists more tokens than its model has.
    entries = content["vocab"][
        : config["default_vocab_size"] - config["default_num_special_tokens"]
    ]
    for token in tokens:
        raw = bytes_of(token) or b""
        text = raw.decode(errors="replace")
        entries.append(
            {
                "rank": len(entries),
                "token_bytes": base64.b64encode(raw).decode(),
                "token_str": text if text.encode() == raw else None,
            }
        )
    config["default_vocab_size"] += len(tokens)
    config["num_vocab_tokens"] = len(entries)
    write_json(out, content | {"vocab": entries})


def _write_sentencepiece(source: Path, out: Path, tokens: list[str]) -> None:
    schema = need("sentencepiece.sentencepiece_model_pb2", f"Extending {source.name}", "vocabulary")
    model = schema.ModelProto.FromString(source.read_bytes())
    lowest = min(piece.score for piece in model.pieces)
    step = max(4 * float(np.spacing(np.float32(abs(lowest)))), 1.0)  # scores are float32
    for number, token in enumerate(tokens, 1):
        model.pieces.add(piece=token, score=lowest - number * step)
    model.trainer_spec.vocab_size = len(model.pieces)
    out.write_bytes(model.SerializeToString())
