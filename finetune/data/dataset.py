"""All of a run's data: tokenized, checked, and split into training and evaluation."""

import hashlib
import itertools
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
    found = list(
        itertools.islice((p for p in problems if p.fatal or config.data.on_error == "stop"), LISTED)
    )
    if fatal := [problem for problem in found if problem.fatal]:
        raise UserError(describe(source, fatal[0]))
    if found:
        remedy = "Mend these, or set data.on_error: skip. `python -m utils.validate_data` lists every bad record."
        raise UserError("\n".join([*(describe(source, problem) for problem in found), remedy]))


@dataclass
class Dataset:
    config: Config
    sources: list[tuple[Source, TokenCache]]

    @staticmethod
    def prepare(config: Config, codec: Codec, strict: bool = True) -> "Dataset":
        """With `strict`, stops at the first bad records and leaves out evaluation data that won't be used."""
        data = config.data
        options = Options(
            config.seq_len, data.too_long, data.columns, data.instruct.dynamic_chunk_fn_call
        )
        sources = []
        for source in sources_of(data, config.evaluates or not strict):
            check = partial(_stop_on, config, source) if strict else lambda _: None
            entry = tokenized(codec, options, source.files, check)
            check(entry.problems())  # type: ignore[arg-type]
            sources.append((source, entry))
        return Dataset(config, sources)

    def check(self, files: ModelFiles, vocab_size: int) -> None:
        for ours, theirs in self.config.data.columns.items():
            found = any(f"column {ours}" in entry.summary["notes"] for _, entry in self.sources)
            if not found and ours not in ("role", "content"):  # those two name a message's fields
                raise UserError(
                    f"data.columns.{ours}: no record has a field named {brief(theirs, 60)}. Check the name."
                )
        for source, entry in self.sources:
            if not len(entry.index):
                notes = entry.summary["notes"]
                cause = "every record is bad, or has weight 0. `python -m utils.validate_data` shows which"
                if notes.get("truncated") or notes.get("skipped_long"):
                    cause = "the answers don't fit in seq_len. Raise it"
                elif not notes.get("records"):
                    cause = "it holds no records. Check the file"
                raise UserError(f"{source.name} has no target tokens: {cause}.")
            if (largest := entry.summary["largest_token"]) >= vocab_size:
                advice = (
                    extension_advice(files)
                    if vocab_size == V1_SIZE
                    else "Use the model's own tokenizer"
                )
                raise UserError(
                    f"{source.name} needs token {largest}, and the model has only {vocab_size:,}. {advice}."
                )
        if self.config.num_epochs and len({part.source.weight for part in self.train}) > 1:
            raise UserError(
                "num_epochs trains each sample equally often, so sources can't be weighted. Use max_steps."
            )
        if not self.train:
            raise UserError(
                "data.eval_fraction leaves nothing to train on. Give more data, or evaluation files."
            )

    @cached_property
    def _held_out(self) -> np.ndarray:
        """Chosen by content, so that copies of a record never fall on both sides."""
        config = self.config
        if not (config.data.eval_fraction and config.evaluates):
            return np.zeros(0, np.uint64)
        digests = np.unique(
            np.concatenate([e.index["digest"] for s, e in self.sources if not s.is_eval])
        )
        count = max(round(config.data.eval_fraction * len(digests)), 1)
        return digests[packing.scramble(digests, config.seed).argsort()[:count]]

    def _parts(self, for_eval: bool) -> list[Part]:
        parts = []
        for source, entry in self.sources:
            is_eval = np.isin(entry.index["digest"], self._held_out) | source.is_eval
            parts.append(Part(source, entry, np.flatnonzero(is_eval == for_eval)))
        return [part for part in parts if len(part.rows)]

    @cached_property
    def train(self) -> list[Part]:
        return self._parts(for_eval=False)

    @cached_property
    def evaluation(self) -> list[Part]:
        return self._parts(for_eval=True)

    @cached_property
    def _epochs(self) -> list[Pack]:
        config = self.config
        return list(
            packing.whole_epochs(self.train, config.pack_size, config.seed, config.num_epochs or 0)
        )

    def packs(self) -> Iterator[Pack]:
        config = self.config
        return (
            iter(self._epochs)
            if config.num_epochs
            else packing.weighted(self.train, config.pack_size, config.seed)
        )

    def eval_packs(self) -> list[Pack]:
        return [
            pack
            for part in self.evaluation
            for pack in packing.epoch_packs(part, self.config.pack_size)
        ]

    def steps(self, packs_per_step: int) -> int:
        if self.config.num_epochs:
            return -(-len(self._epochs) // packs_per_step)
        return self.config.max_steps or DEFAULT_STEPS

    def skipped(self, limit: int | None = LISTED) -> list[str]:
        bad = (
            describe(source, problem)
            for source, entry in self.sources
            for problem in entry.problems()
        )
        return list(itertools.islice(bad, limit))

    def special_used(self) -> dict[str, int]:
        return {
            text: token
            for _, entry in self.sources
            for text, token in entry.summary["special_used"].items()
        }

    def identity(self) -> dict[str, list[str]]:
        """Changes with the tokens, but not with where the files lie or how they are saved."""

        def digest(part: Part) -> str:
            content = hashlib.sha256(
                part.column("digest").tobytes() + part.column("record").tobytes()
            ).hexdigest()
            return f"{len(part.rows)} samples {content[:12]}"

        train = [
            f"{digest(p)}, weight {p.source.weight:g}{', shuffled' * p.source.shuffle}"
            for p in self.train
        ]
        return {
            "training data": train,
            "evaluation data": [digest(part) for part in self.evaluation],
        }

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Dataset, (self.config, self.sources)
