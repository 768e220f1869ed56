"""All of a run's data: tokenized, checked, and split into training and validation sets."""

import hashlib
import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from finetune.config.schema import Config
from finetune.data import checks, holdout, packing, record_steps
from finetune.data.cache import TokenCache, tokenized
from finetune.data.column_roles import read_for, settled_sources
from finetune.data.copies import DataFile
from finetune.data.packing import Pack, Part
from finetune.data.problems import LISTED, BadRecordCheck, Causes, describe
from finetune.data.samples import Options
from finetune.data.sources.source import DATA_VERSION, Record, Source, sources_of, weights_differ
from finetune.errors import BadData
from finetune.io.hub import ModelFiles
from finetune.tokenizer.codec import Codec

_VERSION_KEY = "data version"
EXTENDED_KEY = "extended after epochs"
_EPOCH_ORDERS = 64  # distinct shuffles, after which they repeat


def version_of(identity: Mapping[str, Any] | None) -> int | None:
    """Returns the data version of the run that has this identity, or None for a new run."""
    return identity.get(_VERSION_KEY, 1) if identity else None


def _fingerprint(part: Part) -> str:
    content = part.column("digest").tobytes() + part.column("record").tobytes()
    return f"{len(part.rows)} samples {hashlib.sha256(content).hexdigest()[:12]}"


def _earlier_epochs(config: Config, stored: Mapping[str, Any]) -> tuple[int, ...]:
    if config.records_per_step or not config.num_epochs or not stored.get("num_epochs"):
        return ()
    earlier = (*stored.get(EXTENDED_KEY, ()), stored["num_epochs"])
    return tuple(epochs for epochs in earlier if epochs < config.num_epochs)


@dataclass
class Dataset:
    config: Config
    sources: list[tuple[Source, TokenCache]]
    version: int = DATA_VERSION
    # An extended run of packs ended a step with each of these epochs, which may have been short.
    earlier_epochs: tuple[int, ...] = ()

    @staticmethod
    def prepare(
        config: Config,
        codec: Codec,
        strict: bool = True,
        stored: Mapping[str, Any] | None = None,
        recorded: Sequence[Record] = (),
    ) -> "Dataset":
        """Fetches and tokenizes the config's sources.

        `strict` stops at bad records and unused text, and leaves out unused evaluation data.
        `stored` is the identity of the run to resume, whose split, pieces and order are kept.
        `recorded` is that run's data_files, which pin the revisions of remote sources.
        """
        with_eval = config.evaluates or not strict
        sources = sources_of(config.data, with_eval, recorded, version=version_of(stored))
        return Dataset.of(sources, config, codec, strict, stored)

    @staticmethod
    def of(
        sources: list[Source],
        config: Config,
        codec: Codec,
        strict: bool = True,
        stored: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """Tokenizes sources that are fetched already, in place of the config's."""
        version = version_of(stored) or DATA_VERSION
        data = config.data
        sources = read_for(config.objective, sources)
        if version == DATA_VERSION:
            sources = settled_sources(sources)

        def with_tokens(source: Source) -> tuple[Source, TokenCache]:
            options = Options(
                seq_len=config.seq_len,
                too_long=data.too_long,
                mapping=source.mapping,
                bos_on_pieces=version > 1,
                train_on_prompts=data.train_on_prompts,
            )
            check = BadRecordCheck(source, stops=data.on_error == "stop", is_new_run=not stored)
            on_chunk = check.check_chunk if strict else lambda chunk: None
            entry = tokenized(codec, options, source.files, on_chunk)
            if checks.has_marks_taken_for_text(source, entry.summary["notes"]):
                return with_tokens(
                    replace(source, mapping=replace(source.mapping, has_images=True))
                )
            if strict:
                check.check_all(entry.problems())
            return source, entry

        entries = [with_tokens(source) for source in sources]
        if strict and not stored:  # a resumed run keeps the tokens that it had
            checks.check_all_is_used(entries)
            if codec.image_processor:
                for source, entry in entries:
                    checks.check_marks_have_images(source, entry.summary["notes"])
        return Dataset(config, entries, version, _earlier_epochs(config, stored or {}))

    def check(self, files: ModelFiles, vocab_size: int) -> None:
        context = checks.context_length(files)
        checks.check_system_prompt(self.sources)
        checks.check_lengths(self.sources, self.config.seq_len, context)
        for source, entry in self.sources:
            checks.check_source(source, entry, files, vocab_size)
            checks.check_skipped(source, entry, self.config.data.max_bad_share)
        if not self.train:
            raise BadData(
                "data.eval_fraction leaves nothing to train on. "
                "Give more data, or evaluation files."
            )
        checks.warn_of_long_samples(self.sources, context)

    @property
    def mixes_epochs(self) -> bool:
        trained = (source for source, _ in self.sources if not source.is_eval)
        return bool(self.config.num_epochs) and weights_differ(trained)

    @cached_property
    def _held_out(self) -> np.ndarray:
        config = self.config
        if not (config.data.eval_fraction and config.evaluates):
            return np.zeros(0, np.uint64)
        entries = [(source, entry) for source, entry in self.sources if not source.is_eval]
        trained = [(source, entry.index) for source, entry in entries]
        fraction = config.data.eval_fraction
        links = holdout.links_by_image([entry for _, entry in entries], fraction)
        if self.mixes_epochs:
            return holdout.held_out_of_mixture(trained, fraction, config.seed, self.version, links)
        index = np.concatenate([index for _, index in trained])
        return holdout.held_out(index, fraction, config.seed, self.version, links)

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

    @property
    def _epoch_orders(self) -> int:
        return sys.maxsize if self.version == 1 else _EPOCH_ORDERS

    @cached_property
    def _pack_counts(self) -> list[int]:
        """The number of packs in the run as it began, and in each extension of it."""
        config = self.config
        totals = map(self._count_packs, (*self.earlier_epochs, config.num_epochs or 0))
        return np.diff([0, *totals]).tolist()

    def _count_packs(self, epochs: int) -> int:
        size, seed = self.config.pack_size, self.config.seed
        if self.mixes_epochs:
            return sum(1 for _ in packing.weighted_epochs(self.train, size, seed, epochs))
        return packing.count_packs(self.train, size, seed, epochs, self._epoch_orders)

    @cached_property
    def _mixed_steps(self) -> int:
        return sum(1 for _ in self.steps_of_records(self.config.records_per_step or 1))

    def packs(self) -> Iterator[Pack]:
        config = self.config
        if config.num_epochs and not self.mixes_epochs:
            return packing.whole_epochs(
                self.train, config.pack_size, config.seed, config.num_epochs, self._epoch_orders
            )
        return packing.weighted(self.train, config.pack_size, config.seed)

    def eval_packs(self) -> list[Pack]:
        size = self.config.pack_size
        return [pack for part in self.evaluation for pack in packing.epoch_packs(part, size)]

    def steps(self, packs_per_step: int) -> int:
        config = self.config
        if not config.num_epochs:
            return config.max_steps or 1
        if not self.train:
            return 0
        if config.records_per_step and self.mixes_epochs:
            return self._mixed_steps
        if config.records_per_step:
            records = sum(map(record_steps.count_records, self.train))
            return config.num_epochs * math.ceil(records / config.records_per_step)
        return sum(math.ceil(count / packs_per_step) for count in self._pack_counts)

    def step_packs(self, packs_per_step: int) -> Iterator[list[Pack]]:
        """Yields the packs of each optimizer step of the run."""
        if not self.train:
            return
        steps = self.steps(packs_per_step)
        if self.config.records_per_step:
            yield from itertools.islice(self.steps_of_records(self.config.records_per_step), steps)
            return
        stream = self.packs()
        for count in self._pack_counts if self.config.num_epochs else [steps * packs_per_step]:
            for taken in range(0, count, packs_per_step):
                yield list(itertools.islice(stream, min(packs_per_step, count - taken)))

    def steps_of_records(self, size: int) -> Iterator[list[Pack]]:
        config = self.config
        if not config.num_epochs:
            return record_steps.weighted(self.train, size, config.seed)
        epochs = record_steps.weighted_epochs if self.mixes_epochs else record_steps.whole_epochs
        return epochs(self.train, size, config.seed, config.num_epochs)

    def problems(self) -> Iterator[tuple[DataFile, int, str]]:
        for source, entry in self.sources:
            for problem in entry.problems():
                yield source.files[problem.file], problem.line, problem.cause

    def bad_records(self) -> list[str]:
        """Returns a message for each bad record."""
        return [describe(*problem) for problem in self.problems()]

    def skipped(self, limit: int | None = LISTED) -> list[str]:
        """Returns a message for each cause of bad records."""
        causes = Causes()
        for problem in self.problems():
            causes.add(*problem)
        return causes.messages(limit)

    @property
    def has_images(self) -> bool:
        return any(entry.index["image_tokens"].any() for _, entry in self.sources)

    def image_ids(self) -> set[int]:
        """Returns the ids of the images that the samples have."""
        ids: set[int] = set()
        for _, entry in self.sources:
            ids.update(*entry.images_by_row().values())
        return ids

    def special_used(self) -> dict[str, int]:
        used: dict[str, int] = {}
        for _, entry in self.sources:
            used.update(entry.summary["special_used"])
        return used

    def identity(self) -> dict[str, Any]:
        """Returns a fingerprint that changes with the tokens, but not with paths or formats."""
        train = []
        for part in self.train:
            description = f"{_fingerprint(part)}, weight {part.source.weight:g}"
            if part.source.shuffle:
                description += ", shuffled"
            train.append(description)
        identity: dict[str, Any] = {
            "training data": train,
            "evaluation data": [_fingerprint(part) for part in self.evaluation],
        }
        if self.version > 1:
            identity[_VERSION_KEY] = self.version
        if self.earlier_epochs:
            identity[EXTENDED_KEY] = list(self.earlier_epochs)
        return identity

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Dataset, (self.config, self.sources, self.version, self.earlier_epochs)
