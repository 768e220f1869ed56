"""What `evaluate` scores: samples for the loss, and questions to answer. Rank 0 only."""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from finetune.config.objective_schema import ObjectiveConfig
from finetune.config.recorded import config_of_run
from finetune.config.schema import Config
from finetune.data.checks import context_length, longest_sample, too_long_samples
from finetune.data.dataset import Dataset
from finetune.data.items import conversations_in
from finetune.data.map_function import KEY as MAP_KEY
from finetune.data.notices import source_warnings
from finetune.data.packing import Part
from finetune.data.problems import Causes
from finetune.errors import BadData, UserError, log, warning_on_failure
from finetune.functions import from_folder
from finetune.inference.new_data import new_sources, recorded_function
from finetune.inference.saved_model import SavedModel
from finetune.parallel.refusals import require_positions
from finetune.scoring import trained_rows
from finetune.scoring.options import Options
from finetune.scoring.questions import Question, questions_in, record_numbers
from finetune.tokenizer.conversation import RecordError

_PLACES_NAMED = 3
_DEFAULT_SEQ_LEN = 8192  # where no run says


@dataclass(frozen=True)
class EvalSet:
    parts: list[Part]
    objective: ObjectiveConfig
    questions: list[Question]
    was_trained: np.ndarray  # for each sample
    training: list[Part]  # the first run's, if they can still be read
    skipped: int  # bad records, which data.on_error: skip leaves out

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([part.column(name) for part in self.parts])

    @cached_property
    def records(self) -> np.ndarray:
        """The record of each sample."""
        return np.concatenate(record_numbers(self.parts))

    @cached_property
    def sources(self) -> np.ndarray:
        """The source of each sample."""
        names = [part.source.name for part in self.parts]
        return np.repeat(names, [len(part.rows) for part in self.parts])

    def asks(self, samples: np.ndarray) -> np.ndarray:
        """Says of each question whether its record is among the chosen samples."""
        return np.isin([question.record for question in self.questions], self.records[samples])

    def digest(self, samples: np.ndarray, *settings: object) -> str:
        content = self.column("digest")[samples].tobytes() + repr(settings).encode()
        return hashlib.sha256(content).hexdigest()[:16]


def open_eval_set(options: Options, models: list[SavedModel]) -> EvalSet:
    saved = models[0]
    function = dict(options.reading).get(MAP_KEY)
    function = function and from_folder(function, Path.cwd(), MAP_KEY)
    training: dict[Path, list[Part]] = {}
    if options.data is None:
        data = _own_data(saved, function)
        assert saved.run
        parts = data.evaluation
        training[saved.run.folder] = data.train
    else:
        data = _new_data(options, saved)
        parts = data.train

    earlier: list[Part] = []
    for run in {own.run.folder: own.run for own in models if own.run}.values():
        start = trained_rows.start_of(run)
        earlier += trained_rows.trained_before(start, saved.base.files, saved.codec)
        if run.folder not in training:
            with warning_on_failure(trained_rows.UNCHECKED), trained_rows.where_it_ran(run):
                own_function = function if function == recorded_function(run) else None
                training[run.folder] = trained_rows.data_of(run, saved.codec, own_function).train
    trained = earlier + [part for own in training.values() for part in own]

    asks = not options.loss_only and not data.config.objective.has_pairs
    with trained_rows.where_it_ran(None if options.data else saved.run):
        questions = _questions(parts, saved) if asks else []
    return EvalSet(
        parts,
        data.config.objective,
        questions,
        was_trained=_trained_samples(parts, trained),
        training=training.get(saved.run.folder, []) if saved.run else [],
        skipped=sum(1 for _ in data.problems()) if options.data else 0,
    )


def _own_data(saved: SavedModel, function: str | None) -> Dataset:
    run = saved.run
    if run is None or not run.facts["identity"]["evaluation data"]:
        cause = f"{run.folder} held no rows out" if run else "There is no run to take rows from"
        raise UserError(f"{cause}. Give --data, with records that were not trained on.")
    with trained_rows.where_it_ran(run):
        try:
            data = trained_rows.data_of(run, saved.codec, function)
        except UserError as error:
            error.args = (f"{error}\nGive the held-out rows as --data.",)  # and keeps its kind
            raise
    return data


def _new_data(options: Options, saved: SavedModel) -> Dataset:
    assert options.data
    base = saved.base
    seq_len = options.seq_len
    reading, sources = new_sources(saved, "--data", options.data, options.reading)
    run_config = config_of_run(saved.run.facts) if saved.run else None
    objective = ObjectiveConfig()
    if sources[0].mapping.has_pairs:
        own = run_config.objective if run_config else objective
        objective = own if own.has_pairs else ObjectiveConfig("dpo")
        reading = replace(reading, train_on_prompts=False)
    context = base.backbone.max_positions or context_length(base.files)
    usual = run_config.seq_len if run_config else min(_DEFAULT_SEQ_LEN, context or _DEFAULT_SEQ_LEN)
    config = Config(
        base.files.name,
        run_dir="unused",
        data=replace(reading, too_long="stop", max_bad_share=1.0),
        objective=objective,
        seq_len=max(seq_len or usual, 2),
    )
    # Texts are split at that length. Conversations stay whole, however long they are.
    data = Dataset.of(sources, config, saved.codec)
    limit = seq_len or max(context or math.inf, usual)
    if too_long := too_long_samples(data.sources, limit):
        remedy = "Raise --seq_len." if seq_len else "That is the model's context: shorten them."
        raise BadData(f"{too_long} {remedy}")
    longest = max(config.seq_len, longest_sample(data.sources))
    data = replace(data, config=replace(config, seq_len=longest))
    data.check(base.files, base.backbone.vocab_size)
    require_positions(data, base.backbone)
    for warning in [*data.skipped(), *source_warnings(data.sources)]:
        log.warning(warning)
    return data


def _questions(parts: list[Part], saved: SavedModel) -> list[Question]:
    questions: list[Question] = []
    faults = Causes()
    for part, numbers in zip(parts, record_numbers(parts), strict=True):
        number_of = dict(zip(part.column("record").tolist(), numbers.tolist(), strict=True))
        for item, _ in conversations_in(part):
            try:
                questions += questions_in(
                    number_of[item.record], item, saved.codec, saved.base.backbone
                )
            except RecordError as error:
                faults.add(item.path, item.line, str(error))
    if faults.messages():
        remedy = "Mend these, since every record is scored, or add --loss_only."
        raise BadData("\n".join([*faults.messages(), remedy]))
    return questions


def _trained_samples(parts: list[Part], trained: list[Part]) -> np.ndarray:
    """Says of each sample whether any of its record was trained on, and warns of those."""
    flags = []
    places = []
    for part, records in zip(parts, record_numbers(parts), strict=True):
        flags.append(np.isin(records, records[trained_rows.were_trained(part, trained)]))
        places += replace(part, rows=part.rows[flags[-1]]).places()
    if places:
        log.warning(
            f"{len(places):,} of these records were also trained on, so they are scored apart. "
            f"The first: {'; '.join(places[:_PLACES_NAMED])}."
        )
    return np.concatenate(flags)
