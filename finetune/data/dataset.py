"""All of a run's data: tokenized, checked, and split into training and evaluation."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from finetune.config.schema import Config
from finetune.data import packing
from finetune.data.cache import TokenCache, tokenized
from finetune.data.encoding import Options, Problem
from finetune.data.packing import Pack, Part
from finetune.data.sources import Source, sources_of
from finetune.errors import UserError, brief
from finetune.hub import ModelFiles
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.files import V1_SIZE
from finetune.tokenizer.opening import extension_advice

DEFAULT_STEPS = 100
LISTED = 10


def describe(source: Source, problem: Problem) -> str:
    return f"{source.files[problem.file]}, line {problem.line}: {problem.cause}."


def _stop_on(config: Config, source: Source, problems: Iterable[Problem]) -> None:
    lines = []
    for problem in problems:
        if problem.fatal:
            raise UserError(describe(source, problem))
        if config.data.on_error == "stop":
            lines.append(describe(source, problem))
        if len(lines) == LISTED:
            break
    if lines:
        lines.append(
            "Mend these, or set data.on_error: skip. "
            "`python -m utils.validate_data` lists every bad record."
        )
        raise UserError("\n".join(lines))


def _ignore(problems: Iterable[Problem]) -> None:
    pass


def _why_no_targets(notes: dict[str, int]) -> str:
    if notes.get("truncated") or notes.get("skipped_long"):
        return "the answers don't fit in seq_len. Raise it"
    if not notes.get("records"):
        return "it holds no records. Check the file"
    return "every record is bad, or has weight 0. `python -m utils.validate_data` shows which"


def _check_source(source: Source, entry: TokenCache, files: ModelFiles, vocab_size: int) -> None:
    if not len(entry.index):
        cause = _why_no_targets(entry.summary["notes"])
        raise UserError(f"{source.name} has no target tokens: {cause}.")
    largest = entry.summary["largest_token"]
    if largest >= vocab_size:
        advice = "Use the model's own tokenizer"
        if vocab_size == V1_SIZE:
            advice = extension_advice(files)
        raise UserError(
            f"{source.name} needs token {largest}, and the model has only {vocab_size:,}. {advice}."
        )


def _fingerprint(part: Part) -> str:
    content = part.column("digest").tobytes() + part.column("record").tobytes()
    return f"{len(part.rows)} samples {hashlib.sha256(content).hexdigest()[:12]}"


@dataclass
class Dataset:
    config: Config
    sources: list[tuple[Source, TokenCache]]

    @staticmethod
    def prepare(config: Config, codec: Codec, strict: bool = True) -> "Dataset":
        """`strict` stops at the first bad records, and leaves out unused evaluation data."""
        data = config.data
        options = Options(
            seq_len=config.seq_len,
            too_long=data.too_long,
            columns=data.columns,
            every_tool_turn=data.instruct.dynamic_chunk_fn_call,
        )
        sources = []
        for source in sources_of(data, with_eval=config.evaluates or not strict):
            on_problems = partial(_stop_on, config, source) if strict else _ignore
            entry = tokenized(codec, options, source.files, on_problems)
            on_problems(entry.problems())  # an entry from the cache has reported none yet
            sources.append((source, entry))
        return Dataset(config, sources)

    def check(self, files: ModelFiles, vocab_size: int) -> None:
        self._check_columns()
        for source, entry in self.sources:
            _check_source(source, entry, files, vocab_size)
        if self.config.num_epochs and len({part.source.weight for part in self.train}) > 1:
            raise UserError(
                "num_epochs trains each sample equally often, so sources can't be weighted. "
                "Use max_steps."
            )
        if not self.train:
            raise UserError(
                "data.eval_fraction leaves nothing to train on. "
                "Give more data, or evaluation files."
            )

    def _check_columns(self) -> None:
        for ours, theirs in self.config.data.columns.items():
            if ours in ("role", "content"):  # these name a message's fields, not a record's
                continue
            if not any(f"column {ours}" in entry.summary["notes"] for _, entry in self.sources):
                raise UserError(
                    f"data.columns.{ours}: no record has a field named {brief(theirs, 60)}. "
                    "Check the name."
                )

    @cached_property
    def _held_out(self) -> np.ndarray:
        """Chosen by content, so that copies of a record never fall on both sides."""
        config = self.config
        if not (config.data.eval_fraction and config.evaluates):
            return np.zeros(0, np.uint64)
        by_source = [entry.index["digest"] for source, entry in self.sources if not source.is_eval]
        digests = np.unique(np.concatenate(by_source))
        count = max(round(config.data.eval_fraction * len(digests)), 1)
        order = packing.scramble(digests, config.seed).argsort()
        return digests[order[:count]]

    def _parts(self, for_eval: bool) -> list[Part]:
        parts = []
        for source, entry in self.sources:
            is_eval = np.isin(entry.index["digest"], self._held_out) | source.is_eval
            rows = np.flatnonzero(is_eval == for_eval)
            if len(rows):
                parts.append(Part(source, entry, rows))
        return parts

    @cached_property
    def train(self) -> list[Part]:
        return self._parts(for_eval=False)

    @cached_property
    def evaluation(self) -> list[Part]:
        return self._parts(for_eval=True)

    @cached_property
    def _epochs(self) -> list[Pack]:
        config = self.config
        epochs = config.num_epochs or 0
        return list(packing.whole_epochs(self.train, config.pack_size, config.seed, epochs))

    def packs(self) -> Iterator[Pack]:
        if self.config.num_epochs:
            return iter(self._epochs)
        return packing.weighted(self.train, self.config.pack_size, self.config.seed)

    def eval_packs(self) -> list[Pack]:
        packs: list[Pack] = []
        for part in self.evaluation:
            packs.extend(packing.epoch_packs(part, self.config.pack_size))
        return packs

    def steps(self, packs_per_step: int) -> int:
        if self.config.num_epochs:
            return math.ceil(len(self._epochs) / packs_per_step)
        return self.config.max_steps or DEFAULT_STEPS

    def _bad_records(self) -> Iterator[str]:
        for source, entry in self.sources:
            for problem in entry.problems():
                yield describe(source, problem)

    def skipped(self, limit: int | None = LISTED) -> list[str]:
        return list(itertools.islice(self._bad_records(), limit))

    def special_used(self) -> dict[str, int]:
        used: dict[str, int] = {}
        for _, entry in self.sources:
            used.update(entry.summary["special_used"])
        return used

    def identity(self) -> dict[str, list[str]]:
        """Changes with the tokens, but not with where the files lie or how they are saved."""
        train = []
        for part in self.train:
            description = f"{_fingerprint(part)}, weight {part.source.weight:g}"
            if part.source.shuffle:
                description += ", shuffled"
            train.append(description)
        return {
            "training data": train,
            "evaluation data": [_fingerprint(part) for part in self.evaluation],
        }

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Dataset, (self.config, self.sources)
