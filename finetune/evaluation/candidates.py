"""Chooses the models and baselines that `evaluate` scores, and their inputs. Only rank 0 does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from finetune.checkpoint.format import RunRecord
from finetune.data.checks import context_length
from finetune.data.items import conversations_in
from finetune.data.packing import Part, scramble
from finetune.errors import UserError, need, note, warning_on_failure
from finetune.evaluation.eval_set import EvalSet, Question, text_since_last_answer, token_limits
from finetune.evaluation.figures import Role
from finetune.evaluation.options import Options
from finetune.evaluation.trained_rows import in_working_folder
from finetune.inference.bits_per_byte import NOT_COMPARED, UnextendedModel, target_bytes
from finetune.inference.losses import Label, longest_branch
from finetune.inference.saved_model import SavedModel
from finetune.objectives.objective import OnPolicy
from finetune.objectives.preference import Dpo, Preference
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation, Message, RecordError
from finetune.weights import lineage
from finetune.weights.merge import AdapterInfo, Trained
from model.sample import Sample

BASE_WITH_LABELS = "the base, told the labels"
BASE_TOP_LABEL = "the base's most probable label"
COMMONEST = "the commonest class"
TF_IDF = "TF-IDF"
SHOTS = 3
_MOST_EXAMPLES = 20_000  # for TF-IDF
_CHOSEN_AMONG = 20  # examples, of which the shorter ones are shown
STARTING_ADAPTER = "the starting adapter"
UNQUANTISED = "the base, not quantised"
_WEIGHTS_SHARE = 0.7  # of the devices' memory, beside a cache


class Example(NamedTuple):
    prompt: Conversation
    answer: Message


def _examples(parts: Sequence[Part], most: int) -> list[Example]:
    """Returns up to so many training records that have one answer, drawn at random."""
    keys = [scramble(part.column("digest"), 0) for part in parts]
    largest = np.sort(np.concatenate(keys))[:most][-1]
    examples = []
    for part, part_keys in zip(parts, keys, strict=True):
        for _, conversation in conversations_in(
            replace(part, rows=part.rows[part_keys <= largest])
        ):
            *prompt, answer = conversation.messages
            if answer.trained and not answer.calls and not any(turn.trained for turn in prompt):
                examples.append(Example(replace(conversation, messages=prompt), answer))
    return examples


def commonest(labels: Sequence[Label]) -> Label:
    return max(labels, key=lambda label: label.records)


def tf_idf_answers(training: Sequence[Part], questions: Sequence[Question]) -> list[str]:
    """Returns the labels that logistic regression gives, on n-grams of words and of characters."""
    need("sklearn", "The TF-IDF baseline", "metrics")
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline, make_union

    features = make_union(
        TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", sublinear_tf=True),
        TfidfVectorizer(
            analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, max_features=100_000
        ),
    )
    model = make_pipeline(features, LogisticRegression(C=10, max_iter=1000))
    examples = _examples(training, _MOST_EXAMPLES)
    texts = [text_since_last_answer(example.prompt) for example in examples]
    model.fit(texts, [example.answer.content.strip() for example in examples])
    return model.predict([question.text for question in questions]).tolist()


def prompts_with_labels(
    questions: Sequence[Question], labels: Sequence[Label], codec: Codec
) -> list[np.ndarray]:
    listed = "\n".join(label.text for label in labels)
    instruction = f"Classify the text. Answer with exactly one of these labels:\n{listed}\n\nText: "
    prompts = []
    for question in questions:
        *earlier, last = question.conversation.messages
        content = instruction + last.content
        if question.conversation.images:
            content = f"{last.content}\n\nAnswer with exactly one of these labels:\n{listed}"
        last = replace(last, content=content, typed=None)
        prompt = codec.prompt(replace(question.conversation, messages=[*earlier, last]))
        prompts.append(np.array(prompt, np.int64))
    return prompts


def shots_from(training: Sequence[Part]) -> list[Example]:
    """Returns a few training records of ordinary length, with a prompt and an answer each."""
    examples = _examples(training, _CHOSEN_AMONG) if training else []
    examples = [shot for shot in examples if shot.prompt.messages[-1].role == "user"]
    # Only that message is shown, so it must have the images that the answer is about.
    examples = [shot for shot in examples if shot.prompt.images == shot.prompt.messages[-1].images]
    examples.sort(key=lambda shot: len(shot.prompt.messages[-1].content + shot.answer.content))
    start = max(len(examples) // 2 - SHOTS, 0)
    return examples[start : start + SHOTS]


def prompts_with_shots(
    questions: Sequence[Question], shots: Sequence[Example], codec: Codec
) -> list[np.ndarray]:
    """Returns few-shot prompts, with the examples between the system prompt and the turns."""
    turns = [message for shot in shots for message in (shot.prompt.messages[-1], shot.answer)]
    prompts = []
    for question in questions:
        messages = question.conversation.messages
        start = int(messages[0].role == "system")
        shown = [*messages[:start], *turns, *messages[start:]]
        prompt = codec.prompt(
            replace(question.conversation, messages=shown, is_prompt_completion=False)
        )
        prompts.append(np.array(prompt, np.int64))
    return prompts


@dataclass(frozen=True)
class ModelInputs:
    """The eval set in one model's tokens. The other ranks have an empty one."""

    samples: list[Sample] = field(default_factory=list)  # for the loss
    sample_numbers: list[int] = field(
        default_factory=list
    )  # the eval set's sample that each is part of
    sizes: list[int] = field(default_factory=list)  # of each one's targets, in bytes
    prompts: list[np.ndarray] = field(default_factory=list)
    limits: list[int] = field(default_factory=list)  # empty if the prompts get no free answer
    labels: list[Label] = field(default_factory=list)
    has_shots: bool = False  # in the prompts

    @property
    def longest_microbatch(self) -> int:
        longest = max(map(len, self.samples), default=0)
        return max(longest, longest_branch(self.prompts, self.labels))


@dataclass(frozen=True)
class Candidate:
    name: str
    role: Role
    saved: SavedModel
    inputs: ModelInputs

    @property
    def quantize(self) -> str | None:
        return self.saved.info.quantize


def checkpoint_names(options: Options, tuned: list[SavedModel]) -> list[str]:
    names: list[str] = []
    for path, saved in zip(options.checkpoints, tuned, strict=False):
        name = f"{saved.run.folder} step {saved.run.step}" if saved.run else str(path)
        if name in (*names, tuned[0].base.files.name):
            raise UserError(f"{name} is given twice, or is the base itself. Leave it out.")
        if saved.codec.identity != tuned[0].codec.identity:
            raise UserError(
                f"{name} has another tokenizer or chat template than {names[0]}, so "
                "their losses can't be compared. Evaluate each by itself."
            )
        if saved.info.processor_kwargs != tuned[0].info.processor_kwargs:
            raise UserError(
                f"{name} has other processor_kwargs than {names[0]}, so they don't see the same "
                "images. Evaluate each by itself."
            )
        names.append(name)
    return names


@dataclass
class Candidates:
    options: Options
    tuned: list[SavedModel]
    eval_set: EvalSet
    labels: list[Label]
    has_score: bool

    def in_order(self, dtype: torch.dtype, memory: float) -> list[Candidate]:
        """Returns the candidates, next to those with the same weights. `memory` is all ranks'."""
        names = checkpoint_names(self.options, self.tuned)
        pairs = zip(names, self.tuned, strict=False)
        tuned = [Candidate(name, "checkpoint", saved, self.inputs) for name, saved in pairs]
        reference = self._reference()
        if not self.options.no_base:
            start = reference or self._starting_adapter()
            return [*self._bases(dtype, memory), *self._original(), *start, *tuned]
        if isinstance(self.eval_set.objective, Dpo) and not reference:  # the rewards need it
            reference = [replace(self._base(), role="reference")]
        return [*reference, *tuned]

    def _limits(self, lengths: list[int]) -> list[int]:
        sampling = self.eval_set.sampling
        given = sampling.max_tokens if sampling else self.options.max_tokens
        return [given] * len(lengths) if given else token_limits(lengths)

    def _sizes(self, samples: list[Sample]) -> list[int]:
        return [target_bytes(self.tuned[0].codec, sample) for sample in samples]

    @cached_property
    def inputs(self) -> ModelInputs:
        questions = self.eval_set.questions
        samples = self.eval_set.samples
        return ModelInputs(
            samples,
            sample_numbers=list(range(len(samples))),
            sizes=self._sizes(samples),
            prompts=[question.prompt for question in questions],
            limits=self._limits([len(question.reference_tokens) for question in questions]),
            labels=self.labels,
        )

    def _base(self) -> Candidate:
        first = self.tuned[0]
        base = Candidate(first.base.files.name, "base", first.untrained(), self.inputs)
        return replace(base, name=f"{base.name} ({base.quantize})") if base.quantize else base

    def _bases(self, dtype: torch.dtype, memory: float) -> list[Candidate]:
        bases = [self._base()]
        if bases[0].quantize:
            base = self.tuned[0].base
            size = sum(math.prod(lazy.shape) for lazy in base.tensors.values()) * dtype.itemsize
            if size <= _WEIGHTS_SHARE * memory:
                info = AdapterInfo(processor_kwargs=self.tuned[0].info.processor_kwargs)
                plain = SavedModel.of(base, Trained({}, info))
                bases.append(Candidate(UNQUANTISED, "baseline", plain, self.inputs))
            else:
                note("The base is scored only as quantised. Unquantised, it needs more devices.")
        has_tools = self.eval_set.sampling and self.eval_set.sampling.has_tools
        if self.has_score and self.options.checkpoints and not has_tools:
            try:
                bases += self._prompted(bases[-1])
            except RecordError as error:
                note(f"The base is scored without a prompt for the task, since {error}.")
        return bases

    def _prompted(self, base: Candidate) -> list[Candidate]:
        """Returns the base with the labels in its prompts, or else a few training rows."""
        questions = self.eval_set.questions
        codec = self.tuned[0].codec
        with in_working_folder(self.tuned[0].run):
            shots = [] if self.labels else shots_from(self.eval_set.training)
        if self.labels:
            name = BASE_WITH_LABELS
            prompts = prompts_with_labels(questions, self.labels, codec)
            inputs = ModelInputs(prompts=prompts, labels=self.labels)
        elif shots:
            name = f"the base, shown {len(shots)} training rows"
            prompts = prompts_with_shots(questions, shots, codec)
            inputs = ModelInputs(prompts=prompts, limits=self.inputs.limits, has_shots=True)
        else:
            return []
        model = self.tuned[0].base
        context = model.backbone.max_positions or context_length(model.files) or math.inf
        if max(inputs.longest_microbatch, *map(len, prompts)) > context:
            raise RecordError("that would not fit in its context")
        if base.quantize:
            name += f" ({base.quantize})"
        return [Candidate(name, "baseline", base.saved, inputs)]

    def _original(self) -> list[Candidate]:
        first = self.tuned[0]
        stage = lineage.before_extension(first.base)
        if stage and not isinstance(self.eval_set.objective, Preference | OnPolicy):
            with warning_on_failure(NOT_COMPARED):
                original = UnextendedModel(stage, first.base, first.info)
                inputs = self._retokenized(original)
                return [Candidate(original.name, "original", original.saved, inputs)]
        return []

    def _retokenized(self, original: UnextendedModel) -> ModelInputs:
        in_pieces = [pieces for part in self.eval_set.parts for pieces in original.samples(part)]
        samples = [piece for pieces in in_pieces for piece in pieces]
        references = [question.reference.written for question in self.eval_set.questions]
        return ModelInputs(
            samples,
            sample_numbers=[number for number, pieces in enumerate(in_pieces) for _ in pieces],
            sizes=self._sizes(samples),
            prompts=[
                np.array(original.retokenizer.tokens(ids.tolist()), np.int64)
                for ids in self.inputs.prompts
            ],
            limits=self._limits([len(original.saved.codec.text(text)) for text in references]),
        )

    def _start(self) -> SavedModel:
        """Returns the adapter that the first run started from, as that run had it."""
        first = self.tuned[0]
        assert first.run
        recorded = first.run.record["started_from"]
        saved = SavedModel(first.base.files.name, Path(recorded["path"]))
        if saved.fingerprint != recorded["fingerprint"]:
            raise UserError(f"{recorded['path']} has changed.")
        assert saved.trained
        info = replace(
            saved.info, quantize=first.info.quantize, processor_kwargs=first.info.processor_kwargs
        )
        return SavedModel.of(first.base, replace(saved.trained, info=info))

    def _starting_adapter(self) -> list[Candidate]:
        run = self.tuned[0].run
        if run and "started_from" in run.record:
            with warning_on_failure("So the adapter that the run started from is not scored."):
                return [Candidate(STARTING_ADAPTER, "baseline", self._start(), self.inputs)]
        return []

    def _reference(self) -> list[Candidate]:
        """Returns the starting adapter, where the run's rewards are measured against it."""
        run = self.tuned[0].run
        record: RunRecord = run.record if run else {}
        objective = self.eval_set.objective
        is_its_objective = record.get("identity", {}).get("objective") == objective.name
        if not (isinstance(objective, Dpo) and is_its_objective and "started_from" in record):
            return []
        try:
            start = self._start()
        except UserError as error:
            message = f"The rewards need the run's reference, its init_from. {error}"
            raise UserError(message) from None
        return [Candidate(record["started_from"]["path"], "reference", start, self.inputs)]
