"""Builds the eval set: samples for the loss, and questions to answer. Only rank 0 does so."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median_low

import numpy as np

from finetune.config.parsing import config_of_run
from finetune.config.schema import Config
from finetune.config.sections import ObjectiveConfig
from finetune.data.checks import context_length, longest_sample, too_long_samples
from finetune.data.columns import holds_preference_pairs
from finetune.data.dataset import Dataset
from finetune.data.diagnostics import source_warnings
from finetune.data.items import Item, conversations_in
from finetune.data.packing import Part, units
from finetune.data.problems import Causes
from finetune.data.records.prompts import asked_in, with_bare_answer
from finetune.data.sources.mapping import KEY as MAP_KEY
from finetune.errors import BadData, UserError, log, warning_on_failure
from finetune.evaluation import trained_rows
from finetune.evaluation.answers import Reference
from finetune.evaluation.options import Options
from finetune.inference.new_data import new_sources, recorded_function
from finetune.inference.sampler import length_problem
from finetune.inference.saved_model import SavedModel
from finetune.io.user_functions import from_folder
from finetune.objectives import objective_for
from finetune.objectives.objective import Objective
from finetune.objectives.preference import Preference
from finetune.planning.validation import require_positions
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation, RecordError
from model.backbone import Backbone
from model.sample import Sample, image_ids

_SPARE_TOKENS = 16  # beside twice the reference
_ENOUGH_DOCUMENTS = 10
_PLACES_NAMED = 3
_DEFAULT_SEQ_LEN = 8192  # where no run says


@dataclass(frozen=True)
class Question:
    record: int  # as `record_numbers` gives it
    item: Item
    conversation: Conversation  # up to the answer
    prompt: np.ndarray
    reference: Reference
    reference_tokens: list[int]  # with the token that ends them

    @property
    def last_message(self) -> str:
        return self.conversation.messages[-1].content

    @property
    def text(self) -> str:
        return text_since_last_answer(self.conversation)


def text_since_last_answer(conversation: Conversation) -> str:
    texts: list[str] = []
    for message in conversation.messages:
        texts = [] if message.role == "assistant" else [*texts, message.content]
    return "\n".join(texts)


def record_numbers(parts: Sequence[Part]) -> list[np.ndarray]:
    """Returns, for the samples of each part, a number that only those of one record share.

    A few long texts are too few to test over, so then each of their pieces counts as a record.
    """
    numbers = [part.column("record") for part in parts]
    if sum(len(np.unique(records)) for records in numbers) < _ENOUGH_DOCUMENTS:
        numbers = [units(part) for part in parts]
    return [records * len(parts) + number for number, records in enumerate(numbers)]


def questions_in(record: int, item: Item, codec: Codec, backbone: Backbone) -> Iterator[Question]:
    """Yields a question for each trained turn, with the record's earlier turns as its prompt."""
    conversation = item.content
    assert isinstance(conversation, Conversation)
    turns = codec.turns(conversation, set())
    listed = [tool["function"]["name"] for tool in conversation.tools]
    # A model without a template has the answer alone for its turns.
    messages = turns.messages if codec.has_chat else conversation.messages
    offset = len(messages) - len(turns.messages)
    for index, message in enumerate(turns.messages):
        if not message.trained or message.role != "assistant":
            continue
        turn = turns.turn_at(index)
        if problem := length_problem(backbone, len(turn.context)):
            raise RecordError(f"a {problem}")
        called = [call.name for call in message.calls]
        written = codec.decode(turn.answer[:-1])  # without the token that ends it
        yield Question(
            record,
            item,
            replace(conversation, messages=messages[: offset + index]),
            prompt=np.array(turn.context, np.int64),
            reference=Reference(written, called, tools=sorted({*listed, *called})),
            reference_tokens=turn.answer,
        )


def question_of_a_prompt(record: int, item: Item, codec: Codec, backbone: Backbone) -> Question:
    """Returns the one question of a record that was read as a prompt, with or without an answer."""
    conversation = item.content
    assert isinstance(conversation, Conversation)
    asked = asked_in(conversation)
    prompt = np.array(codec.prompt(asked), np.int64)
    question = Question(record, item, asked, prompt, Reference("", [], []), [])
    if conversation.messages[-1].trained:
        with suppress(RecordError):  # reading has refused this, if a reward needs the answer
            bare = replace(item, content=with_bare_answer(conversation))
            *_, answered = questions_in(record, bare, codec, backbone)
            question = replace(answered, item=item)
    return question


def token_limits(lengths: Sequence[int]) -> list[int]:
    """Returns each answer's max_tokens, from the lengths of the references.

    A right answer may be longer than a short reference, so none gets less than a typical one.
    """
    typical = median_low(lengths) if lengths else 0
    return [2 * max(length, typical) + _SPARE_TOKENS for length in lengths]


@dataclass(frozen=True)
class EvalSet:
    parts: list[Part]
    objective: Objective
    questions: list[Question]
    was_trained: np.ndarray  # for each sample
    training: list[Part]  # the first run's, if they can still be read
    skipped: int  # bad records, which data.on_error: skip leaves out
    samples: list[Sample]  # for the loss: one for each row of the parts, or none for prompts alone
    sampling: ObjectiveConfig | None  # if the rows are prompts, the objective that answers them

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([part.column(name) for part in self.parts])

    @property
    def has_images(self) -> bool:
        return bool(self.column("image_tokens").any())

    @cached_property
    def records(self) -> np.ndarray:
        """Returns the record number of each sample."""
        return np.concatenate(record_numbers(self.parts))

    @cached_property
    def sources(self) -> np.ndarray:
        """Returns the source's name for each sample."""
        names = [part.source.name for part in self.parts]
        return np.repeat(names, [len(part.rows) for part in self.parts])

    def question_mask(self, samples: np.ndarray) -> np.ndarray:
        """Returns which questions belong to a record in the mask `samples`."""
        return np.isin([question.record for question in self.questions], self.records[samples])

    def digest(self, samples: np.ndarray, *settings: object) -> str:
        content = self.column("digest")[samples].tobytes() + repr(settings).encode()
        return hashlib.sha256(content).hexdigest()[:16]


def open_eval_set(
    options: Options, models: list[SavedModel], sampling: ObjectiveConfig | None
) -> EvalSet:
    """`sampling` is the first run's objective, if that samples its own answers."""
    saved = models[0]
    function = dict(options.reading).get(MAP_KEY)
    function = function and from_folder(function, Path.cwd(), MAP_KEY)
    training: dict[Path, list[Part]] = {}
    if options.data is None:
        data = _validation_data(saved, function)
        assert saved.run
        parts = data.evaluation
        training[saved.run.folder] = data.train
    else:
        data = _new_data(options, saved, None if options.loss_only else sampling)
        parts = data.train

    earlier: list[Part] = []
    for run in {model.run.folder: model.run for model in models if model.run}.values():
        start = trained_rows.start_of(run)
        earlier += trained_rows.trained_before(start, saved.base.files, saved.codec)
        if run.folder not in training:
            with warning_on_failure(trained_rows.UNCHECKED), trained_rows.in_working_folder(run):
                run_function = function if function == recorded_function(run) else None
                training[run.folder] = trained_rows.data_of(run, saved.codec, run_function).train
    trained = earlier + [part for run_parts in training.values() for part in run_parts]

    generates = not options.loss_only and not any(part.has_groups for part in parts)
    sampling = sampling if data.config.objective.generates else None
    with trained_rows.in_working_folder(None if options.data else saved.run):
        questions = _questions(parts, saved) if generates or sampling else []
    if sampling:
        samples = [] if sampling.has_tools else _reference_samples(questions, saved.base.backbone)
    else:
        samples = [sample for part in parts for sample in part.samples()]
    if options.loss_only and not samples:
        raise UserError(
            "--loss_only: the run's held-out records are prompts without answers to imitate, so "
            "they have no loss. Leave it out, or give --data with answers."
        )
    return EvalSet(
        parts,
        objective_for(data.config),
        questions if generates else [],
        was_trained=_trained_samples(parts, trained),
        training=training.get(saved.run.folder, []) if saved.run else [],
        skipped=sum(1 for _ in data.problems()) if options.data else 0,
        samples=samples,
        sampling=sampling,
    )


def _reference_samples(questions: list[Question], backbone: Backbone) -> list[Sample]:
    """Returns each prompt with its record's answer, if every one has an answer that fits."""
    samples = []
    for question in questions:
        ids = np.array([*question.prompt, *question.reference_tokens], np.int64)
        if not question.reference_tokens or length_problem(backbone, len(ids)):
            return []
        samples.append(Sample(ids, np.arange(len(ids)) >= len(question.prompt)))
    return samples


def _validation_data(saved: SavedModel, function: str | None) -> Dataset:
    run = saved.run
    if run is None or not run.record["identity"]["evaluation data"]:
        cause = f"{run.folder} held no rows out" if run else "There is no run to take rows from"
        raise UserError(f"{cause}. Give --data, with records that were not trained on.")
    with trained_rows.in_working_folder(run):
        try:
            return trained_rows.data_of(run, saved.codec, function)
        except UserError as error:
            error.args = (f"{error}\nGive the held-out rows as --data.",)  # and keeps its kind
            raise


def _new_data(options: Options, saved: SavedModel, sampling: ObjectiveConfig | None) -> Dataset:
    try:
        return _read_new_data(options, saved, sampling)
    except BadData as error:
        if sampling:
            error.args = (
                f"{error}\nThe records are read as the run read its prompts. To score them in "
                "another way, give --metric FUNCTION, or --loss_only.",
            )
        raise


def _read_new_data(
    options: Options, saved: SavedModel, sampling: ObjectiveConfig | None
) -> Dataset:
    assert options.data
    base = saved.base
    seq_len = options.seq_len
    reading, sources = new_sources(
        saved, "--data", options.data, options.reading, sampling=sampling
    )
    run_config = config_of_run(saved.run.record) if saved.run else None
    objective = replace(sampling, answer_regex=None) if sampling else ObjectiveConfig()
    if holds_preference_pairs(sources):
        objective = ObjectiveConfig("dpo")
        if run_config and isinstance(objective_for(run_config), Preference):
            objective = run_config.objective
        reading = replace(reading, train_on_prompts=False)
    context = base.backbone.max_positions or context_length(base.files)
    default = (
        run_config.longest_sample
        if run_config
        else min(_DEFAULT_SEQ_LEN, context or _DEFAULT_SEQ_LEN)
    )
    if run_config and objective.generates:
        default = run_config.seq_len
    config = Config(
        base.files.name,
        run_dir="unused",
        data=replace(reading, too_long="stop", max_bad_share=1.0),
        objective=objective,
        seq_len=max(seq_len or default, 2),
    )
    # Texts are split at that length. Conversations stay whole, however long they are.
    data = Dataset.of(sources, config, saved.codec)
    limit = seq_len or max(context or math.inf, default)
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
            arguments = number_of[item.record], item, saved.codec, saved.base.backbone
            try:
                if part.source.mapping.prompts:
                    questions.append(question_of_a_prompt(*arguments))
                else:
                    questions += questions_in(*arguments)
            except RecordError as error:
                faults.add(item.path, item.line, str(error))
    if faults.messages():
        remedy = "Fix these, since every record is scored, or add --loss_only."
        raise BadData("\n".join([*faults.messages(), remedy]))
    return questions


def _trained_samples(parts: list[Part], trained: list[Part]) -> np.ndarray:
    """Returns which samples belong to a record that was trained on, and warns of those."""
    flags = []
    places = []
    for part, records in zip(parts, record_numbers(parts), strict=True):
        flags.append(np.isin(records, records[trained_rows.were_trained(part, trained)]))
        places += replace(part, rows=part.rows[flags[-1]]).places()
    if places:
        log.warning(
            f"{len(places):,} of these records were also trained on, so they are scored "
            f"separately. The first: {'; '.join(places[:_PLACES_NAMED])}."
        )
    seen = {image for part in trained for images in _images_by_row(part) for image in images}
    showing = {
        record
        for part, records, were in zip(parts, record_numbers(parts), flags, strict=True)
        for record, was, images in zip(records, were, _images_by_row(part), strict=False)
        if images & seen and not was
    }
    if showing:
        log.warning(
            f"{len(showing):,} of these records ask something new about an image that was trained "
            "on. They are scored with the rest, so the scores may be better than on new images."
        )
    return np.concatenate(flags)


def _images_by_row(part: Part) -> Iterator[set[int]]:
    """Yields the ids of each sample's images, or nothing if none has any."""
    for row in part.rows.tolist() if part.column("image_tokens").any() else ():
        yield image_ids(part.cache.image_tokens(row))
