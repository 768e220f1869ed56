"""Writes a model with more tokens: listed ones, learned ones, or those of Mistral's v3."""

import base64
import shlex
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from finetune.data.sources.source import Source
from finetune.errors import UserError, log, need
from finetune.export import hf
from finetune.export.export import new_export
from finetune.export.hf_tokenizer import Spec, backend_of, write_tokenizer
from finetune.io.files import read_json, require_space, write_json
from finetune.io.hub import NOTES_FILE
from finetune.tokenizer.codec import any_of
from finetune.tokenizer.files import (
    V1_SIZE,
    V3_SIZE,
    as_hf_tokenizer,
    bundled,
    is_meta,
    mistral_tokenizer_file,
    saved_template,
)
from finetune.tokenizer.vocabulary import bytes_of
from finetune.vocab.learning import Corpus, Learner, read_corpus, require_bpe
from finetune.vocab.new_tokens import draft_embeddings, with_new_rows, with_words
from finetune.vocab.token_file import check_tokens
from finetune.weights import mistral
from finetune.weights.base import BaseModel
from finetune.weights.lineage import Retokenizer, has_untrained_tokens, write_notes
from finetune.weights.merge import AdapterInfo
from finetune.weights.served import by_name, write_templates
from finetune.weights.tensors import Tensors, total_bytes, write_safetensors
from finetune.weights.untrained import row_size

# v3 puts its control tokens right after <unk>, <s> and </s>, and moves every other token up.
V3_CONTROL_TOKENS = range(3, 3 + V3_SIZE - V1_SIZE)
# These would still describe the tokenizer as it was.
_STALE_FILES = ("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")
_EXAMPLES = 5


def _export_command(base: BaseModel, kind: str) -> str:
    return f"finetune export --model {shlex.quote(base.files.name)} --format {kind} --out DIR"


def extend_to_v3(base: BaseModel, out: Path) -> range:
    """Writes a Mistral v1 model with v3's control tokens, and returns their ids."""
    name = base.files.name
    if not mistral.is_format_of(base) or is_meta(base.config):
        raise UserError(
            f"{name} is not in Mistral's format. Give your own tokens with --add_tokens or "
            f"--from_data, or first run: {_export_command(base, 'mistral')}"
        )
    if base.args.vocab_size != V1_SIZE:
        raise UserError(
            f"{name} has {base.args.vocab_size:,} tokens. Only a 32,000-token model needs this."
        )
    new = V3_CONTROL_TOKENS
    tensors = with_new_rows(base, new, resume_at=new.start, pieces={})
    require_space(out, total_bytes(tensors), "the extended model")
    with new_export(out) as folder:
        write_json(folder / "params.json", mistral.params_for(base) | {"vocab_size": V3_SIZE})
        write_json(folder / NOTES_FILE, {"new_tokens": [new.start, new.stop]})
        shutil.copyfile(bundled(V3_SIZE), folder / "tokenizer.model.v3")
        write_safetensors(folder / "consolidated.safetensors", mistral.file_tensors(base, tensors))
    return new


def add_tokens(base: BaseModel, tokens: list[str], out: Path, init: str = "mean") -> range:
    """Writes the model with these added tokens, and returns the ids of its new rows."""
    if base.files.format != "hf":
        raise UserError(
            f"--add_tokens needs a Hugging Face model. First run: {_export_command(base, 'hf')}"
        )
    tokenizer = as_hf_tokenizer(base.files)
    check_tokens(tokens, tokenizer)
    spec = with_words(tokenizer, tokens, base.files.folder)
    new, tensors = _rows_for(base, tokenizer, spec, init)
    require_space(out, total_bytes(tensors), "the extended model")
    with new_export(out) as folder:
        _write_as_hf(folder, base, tensors, tokenizer, spec)
        _write_notes(folder, base, new)
    return new


def learn_tokens(
    base: BaseModel,
    sources: list[Source],
    count: int,
    out: Path,
    init: str = "pieces",
    all_scripts: bool = False,
) -> range:
    """Writes the model with `count` tokens learned from a corpus, and returns the new ids."""
    files = base.files
    native = mistral_tokenizer_file(files, quiet=False) if files.format != "hf" else None
    if files.format != "hf" and not native:
        raise UserError(
            "--from_data needs a Hugging Face model, or one with Mistral's own tokenizer. "
            f"First run: {_export_command(base, 'hf')}"
        )
    tokenizer = as_hf_tokenizer(files)
    require_bpe(tokenizer, files.name)
    if native and len(tokenizer) != base.backbone.vocab_size:
        raise UserError(
            f"{native} has {len(tokenizer):,} tokens, and the model {base.backbone.vocab_size:,}. "
            "Use the model's own file."
        )
    if not files.needs_download:
        base.check_weights()
    corpus = read_corpus(sources, markers=any_of(tokenizer.get_added_vocab()))
    learner = Learner(tokenizer.backend_tokenizer)
    tokens = learner.learn(corpus.words, count, all_scripts)
    spec = learner.spec_with(tokens)
    new, tensors = _rows_for(base, tokenizer, spec, init)
    require_space(out, total_bytes(tensors), "the extended model")
    with new_export(out) as folder:
        if native:
            _write_mistral_tokenizer(native, folder, [token.written for token in tokens])
            _write_as_mistral(folder, base, tensors, new.stop)
        else:
            _write_as_hf(folder, base, tensors, tokenizer, spec)
            for stale in folder.glob("*.model"):  # converters would take it, without the merges
                stale.unlink()
        _write_notes(folder, base, new)
    _show_savings(corpus, learner.backend, backend_of(spec))
    return new


def _rows_for(base: BaseModel, tokenizer: Any, spec: Spec, init: str) -> tuple[range, Tensors]:
    backend = backend_of(spec)
    first = max(tokenizer.get_vocab().values()) + 1
    stop = max(backend.get_vocab().values()) + 1
    pieces = {}
    if init == "pieces":
        respelling = Retokenizer(tokenizer.backend_tokenizer, backend)
        pieces = {token: respelling.pieces(token) for token in range(first, stop)}
    new = range(min(first, base.backbone.vocab_size), stop)
    earlier = base.new_tokens
    was_trained = "made_from" in base.notes and not has_untrained_tokens(base)
    if earlier and earlier.stop != new.start and not was_trained:
        raise UserError(
            f"Tokens {earlier.start} to {earlier.stop - 1} of {base.files.name} are new and "
            "untrained, and a run trains only the newest range of tokens. Train this model and "
            "export it, and then extend that export."
        )
    # Rows that only padded the embedding are used up first.
    return new, with_new_rows(base, new, resume_at=new.stop, pieces=pieces)


def _write_as_hf(
    folder: Path, base: BaseModel, tensors: Tensors, tokenizer: Any, spec: Spec
) -> None:
    config, _ = base.with_vocabulary(tensors[base.embedding].shape[0])
    hf.write_model(
        folder, base, config, tensors, AdapterInfo(), towers=draft_embeddings(base, tensors)
    )
    for stale in _STALE_FILES:
        (folder / stale).unlink(missing_ok=True)
    write_tokenizer(folder, tokenizer, spec)
    write_templates(folder, by_name(tokenizer.chat_template))


def _write_as_mistral(folder: Path, base: BaseModel, tensors: Tensors, size: int) -> None:
    assert mistral.is_format_of(base)
    write_json(folder / "params.json", mistral.params_for(base) | {"vocab_size": size})
    write_safetensors(folder / "consolidated.safetensors", mistral.file_tensors(base, tensors))
    if template := saved_template(base.files, "auto"):
        write_templates(folder, {"default": template})


def _write_mistral_tokenizer(source: Path, folder: Path, tokens: list[str]) -> None:
    if source.suffix == ".json":
        _write_tekken(source, folder / "tekken.json", tokens)
    else:
        version = source.name.rpartition(".model")[2] or ".v1"
        _write_sentencepiece(source, folder / f"tokenizer.model{version}", tokens)


def _write_tekken(source: Path, out: Path, tokens: list[str]) -> None:
    content = read_json(source)
    config = content["config"]
    # The file lists more tokens than its model has.
    in_use = config["default_vocab_size"] - config["default_num_special_tokens"]
    entries = content["vocab"][:in_use]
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


def _write_notes(folder: Path, base: BaseModel, new: range) -> None:
    earlier = base.new_tokens
    if earlier.stop == new.start:  # a second extension keeps the first one's rows trainable
        new = range(earlier.start, new.stop)
    write_notes(folder, base, "extended", new_tokens=[new.start, new.stop], row_size=row_size(base))


def _show_savings(corpus: Corpus, old: Any, new: Any) -> None:
    def length(backend: Any, text: str) -> int:
        return len(backend.encode(text.encode(errors="replace").decode(), add_special_tokens=False))

    passages = corpus.held_out or [corpus.opening]
    before = sum(length(old, passage) for passage in passages)
    after = sum(length(new, passage) for passage in passages)
    what = "Held-out text" if corpus.held_out else "Nothing was held out. The corpus's opening"
    log.info(f"{what} took {before:,} tokens, and takes {after:,}: {1 - after / before:.1%} fewer.")
    shown = 0
    for word, _ in corpus.words.most_common(10_000):
        if len(word.strip()) > 3 and length(new, word) < length(old, word):
            log.info(f"  {word.strip()}: {length(old, word)} -> {length(new, word)}")
            shown += 1
        if shown == _EXAMPLES:
            break
