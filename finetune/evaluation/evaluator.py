"""Runs the base and each checkpoint over one eval set, with one model in memory at a time."""

import gc
import json
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune.backends.runtime import Runtime
from finetune.checkpoint.history import EVALUATE_FOLDER
from finetune.checkpoint.locating import Run, best_of_run
from finetune.config.sections import TEXT_METRICS
from finetune.engine.engine import Engine
from finetune.errors import MissingPackage, NonFinite, UserError, log, note, warning_on_failure
from finetune.evaluation import candidates, metrics
from finetune.evaluation.answers import AnswerParser, compile_answer_regex
from finetune.evaluation.candidates import Candidate, Candidates, ModelInputs, checkpoint_names
from finetune.evaluation.classifier import labels_in
from finetune.evaluation.eval_set import open_eval_set
from finetune.evaluation.figures import Figures, Predictions
from finetune.evaluation.metrics import PASS_FAIL, Answer, Metric, applies, open_metrics
from finetune.evaluation.options import Options, answers_beside, write_results
from finetune.evaluation.rewards import REWARD
from finetune.evaluation.run_task import Answered, RunTask, answer_task, objective_to_score_by
from finetune.evaluation.trained_rows import in_working_folder
from finetune.inference.generator import Context, Generator
from finetune.inference.losses import Label, label_probabilities, labels_of, losses_of, require_room
from finetune.inference.sampling import Sampling
from finetune.inference.saved_model import (
    SavedModel,
    advice_if_out_of_memory,
    default_dtype,
    load_engine,
)
from finetune.inference.scheduler import Completion
from finetune.io import thumbnails
from finetune.io.files import atomic, require_space
from finetune.io.user_functions import from_folder, is_function, require_trusted
from finetune.report import scores
from finetune.report.run_report import write_report
from finetune.run.folder import require_writable


class _Outputs(NamedTuple):
    losses: np.ndarray | None
    answers: list[Completion]
    probabilities: np.ndarray  # (questions, labels)
    episodes: Answered | None = None  # in place of `answers`, for a run that samples its own


def evaluate(runtime: Runtime, options: Options) -> dict[str, Any]:
    """Scores the models, and returns the result that rank 0 writes. A collective."""
    evaluator = _Evaluator(options)
    is_first = runtime.rank == 0
    wanted_dtype = runtime.from_rank0(evaluator.prepare)
    placeholder = SavedModel(None, None)
    dtype = default_dtype(runtime, evaluator.tuned[0] if is_first else placeholder, wanted_dtype)
    groups = evaluator.groups(dtype, runtime.capacity() * runtime.world) if is_first else []
    shapes = runtime.from_rank0(lambda: [(len(each), evaluator.longest(each)) for each in groups])
    for number, (count, longest) in enumerate(shapes):
        empty = Candidate("", "base", placeholder, ModelInputs())
        group = groups[number] if is_first else [empty] * count
        with advice_if_out_of_memory("Give --loss_only, a lower --max_tokens or --dtype bfloat16"):
            # Merged in 16 bits, an adapter would be rounded otherwise than it was in training.
            merge = dtype == torch.float32
            saved = group[0].saved
            engine = load_engine(
                runtime, saved, dtype, merge=merge, longest_microbatch=longest, for_many=True
            )
            for candidate in group:
                log.info(f"Scoring {candidate.name}")
                try:
                    outputs = _run(engine, candidate, evaluator.task)
                except NonFinite as error:
                    raise NonFinite(f"{candidate.name}: {error}") from error
                if is_first:
                    evaluator.add(candidate, outputs)
        del engine
        gc.collect()  # an engine's modules refer to each other
        runtime.free_cache()
    return runtime.from_rank0(evaluator.conclude)


def _run(engine: Engine, candidate: Candidate, task: RunTask | None) -> _Outputs:
    inputs = candidate.inputs
    losses = None
    if engine.runtime.from_rank0(lambda: bool(inputs.samples)):
        losses = losses_of(engine, inputs.samples)
    if engine.runtime.from_rank0(lambda: task is not None):
        episodes = answer_task(engine, task, inputs.prompts if inputs.has_shots else [])
        return _Outputs(losses, [], np.zeros((0, 0)), episodes)
    answers: list[Completion] = []
    prompts = inputs.prompts if inputs.limits else []
    generator = Generator(engine, candidate.saved, Sampling())
    for more in generator.answer_all(prompts, limits=inputs.limits):
        answers += [answer for (answer,) in more]
        if len(answers) < len(prompts):
            log.info(f"  answered {len(answers):,} of {len(prompts):,}")
    return _Outputs(losses, answers, label_probabilities(engine, inputs.prompts, inputs.labels))


def _metrics_of(run: Run, taken: Collection[str]) -> list[Metric]:
    """Returns the run's own metrics, without any function that only its folder names."""
    names = []
    for name in run.record["config"].get("metrics", []):
        with warning_on_failure("Without that, it is left out."):
            if is_function(name):
                name = from_folder(name, run.record["working_folder"], "metric")
                require_trusted(run.folder, name, "metric")
            open_metrics([name], "metric")
            names.append(name)
    return open_metrics(names, "metric", taken=taken)


class _Evaluator:
    """Opens the files, scores the answers and writes the result. Only rank 0 uses it."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.predictions: list[Predictions] = []
        self.runs: dict[str, Run] = {}  # of the checkpoints, by their names
        self.task: RunTask | None = None

    @cached_property
    def tuned(self) -> list[SavedModel]:
        """Returns the checkpoints on the first one's base, which each must have trained on."""
        options = self.options
        first = options.checkpoints[0] if options.checkpoints else None
        others = options.checkpoints[1:]
        opened = partial(SavedModel, step=options.step, processor_kwargs=options.processor_kwargs)
        saved = opened(options.model, first)
        model = options.model or saved.base.files.name
        return [saved, *(opened(model, other) for other in others)]

    def _out(self) -> Path:
        run = self.tuned[0].run
        return self.options.out or scores.next_path(run.folder if run else Path())

    def prepare(self) -> str | None:
        """Makes every check that needs no weights. Returns the dtype to score in, if any is set."""
        options = self.options
        given = [
            from_folder(name, Path.cwd(), "--metric") if is_function(name) else name
            for name in options.metrics
        ]
        options = self.options = replace(options, metrics=given)
        files: dict[str, ModuleType] = {}
        chosen = open_metrics(given, "--metric", files)
        checkpoint_names(options, self.tuned)
        require_writable(self._out().parent, "--out")
        first = self.tuned[0]
        Context.of_saved(first).require_room_for(options.max_tokens)
        sampling = objective_to_score_by(options, first.run)
        self.eval_set = open_eval_set(options, self.tuned, sampling)
        if self.eval_set.has_images:
            first.require_vision()
        regex = options.answer_regex
        if self.eval_set.sampling and not options.loss_only:
            self.task = RunTask(options, first, self.eval_set, files)
            regex = regex or self.task.objective.answer_regex
        self.reader = AnswerParser(first.codec, compile_answer_regex(regex))
        self.labels = self._labels()
        questions = self.eval_set.questions
        require_room(first.base.backbone, [q.prompt for q in questions], self.labels)
        for metric in chosen:
            if not any(applies(metric, self.reader, question) for question in questions):
                raise UserError(
                    f"--metric {metric.name} applies to none of these records. It scores answers, "
                    "and not plain text or preference pairs. Leave it out, or give other data."
                )
        if first.run and questions and not chosen:
            chosen = _metrics_of(first.run, taken=[REWARD] if self.task else [])
        if self.task:
            self._prepare_task(self.task, chosen)
        else:
            self._choose_metrics(chosen)

        references = [self.reader.plain(question.reference.written) for question in questions]
        if options.answer_regex and not any(map(self.reader.extracted, references)):
            log.warning(
                "--answer_regex matches no reference, so what it finds in an answer must equal "
                "the whole reference."
            )
        size = sum(map(len, references)) * (4 + len(self.tuned))
        require_space(self._out(), size, "the answers")
        return options.dtype or (first.run.record["config"]["dtype"] if first.run else None)

    def _labels(self) -> list[Label]:
        """Returns the classes that the run was trained on, or else the eval set's own."""
        eval_set = self.eval_set
        first = self.tuned[0]
        if self.task or not eval_set.questions or self.reader.regex:
            return []
        if not eval_set.column("label").all():
            return []
        if labels := labels_of(first.run):
            return labels
        with in_working_folder(first.run if eval_set.training else None):
            return labels_in(eval_set.training or eval_set.parts, self.reader, first.base.backbone)

    def _choose_metrics(self, chosen: list[Metric]) -> None:
        contents = {question.record: question.item.content for question in self.eval_set.questions}
        usual = metrics.default_metric(c for c in contents.values() if not isinstance(c, str))
        if self.reader.regex:
            usual = "exact_match"
        self.metric = chosen[0].name if chosen else usual
        others = [*PASS_FAIL] if self.labels else [*PASS_FAIL, "f1"]
        others = [name for name in others if name not in [metric.name for metric in chosen]]
        self.metrics = chosen + open_metrics(others, "--metric") if contents else []

    def _prepare_task(self, task: RunTask, chosen: list[Metric]) -> None:
        """Chooses the metrics for a run that samples its own answers, and tries its functions."""
        questions = self.eval_set.questions
        has_references = all(question.reference_tokens for question in questions)
        compares_texts = set(TEXT_METRICS) & set(task.objective.rewards)
        if self.options.answer_regex and not chosen and not compares_texts:
            if not has_references:
                raise UserError("--answer_regex needs records with answers, to compare with.")
            chosen = open_metrics(["exact_match"], "--metric")
        if task.objective.kind != "grpo" and has_references:
            self._choose_metrics(chosen)
        else:
            self.metrics = chosen
            self.metric = chosen[0].name if chosen else REWARD if task.has_rewards else None
            if not self.metric:
                note("The records have no answers, so nothing is scored. Give --metric FUNCTION.")
        task.metrics, task.reader = self.metrics, self.reader
        task.try_functions()

    def groups(self, dtype: torch.dtype, memory: float) -> list[list[Candidate]]:
        """Returns the candidates, in groups that share an engine."""
        has_score = bool(self.metric and self.eval_set.questions)
        chosen = Candidates(self.options, self.tuned, self.eval_set, self.labels, has_score)
        self.max_tokens = max(chosen.inputs.limits, default=0)
        self.dtype = dtype
        in_order = chosen.in_order(dtype, memory)
        return [list(group) for _, group in groupby(in_order, lambda each: id(each.saved))]

    def longest(self, group: list[Candidate]) -> int:
        longest = max(candidate.inputs.longest_microbatch for candidate in group)
        run = self.tuned[0].run
        if run and not self.options.seq_len and group[0].role != "original":
            return max(longest, self.tuned[0].longest_sample)  # it decides how some models run
        return longest

    def _scores(self, answers: list[Answer]) -> dict[str, np.ndarray]:
        questions = self.eval_set.questions
        return {m.name: m.scores(self.reader, questions, answers) for m in self.metrics}

    def _label_answers(self, texts: list[str]) -> list[Answer]:
        tokens = {label.text: label.tokens[:-1] for label in self.labels}
        return [Answer(text, tokens.get(text, [])) for text in texts]

    def add(self, candidate: Candidate, outputs: _Outputs) -> None:
        inputs = candidate.inputs
        losses, completions, probabilities, episodes = outputs
        if losses is not None and not np.isfinite(losses).all():
            log.warning(f"The loss of {candidate.name} is not finite. Try --dtype float32.")
        labels = [inputs.labels[row.argmax()].text for row in probabilities]
        # The first model's tokenizer has every token of the original too.
        tokens = [completion.content for completion in completions]
        answers = [Answer(self.reader.codec.decode(ids), ids) for ids in tokens]
        answers = answers or self._label_answers(labels)
        answered = episodes or Answered(
            [answer.written for answer in answers],
            self._scores(answers),
            sum(completion.finish_reason == "length" for completion in completions),
        )
        trained = candidate.saved.trained
        is_checkpoint = candidate.role == "checkpoint"
        if is_checkpoint and candidate.saved.run:
            self.runs[candidate.name] = candidate.saved.run
        predictions = Predictions(
            candidate.name,
            candidate.role,
            checkpoint=str(trained.origin) if trained and is_checkpoint else None,
            quantize=candidate.quantize,
            losses=None if losses is None else np.bincount(inputs.sample_numbers, losses),
            sizes=None if losses is None else np.bincount(inputs.sample_numbers, inputs.sizes),
            answers=answered.texts,
            scores=answered.scores,
            cut_off=answered.cut_off,
            labels=labels,
            confidences=probabilities.max(1) if labels else None,
        )
        self.predictions.append(predictions)

    def _simple_classifiers(self) -> list[Predictions]:
        if not self.labels or self.options.no_base or not self.options.checkpoints:
            return []
        questions = self.eval_set.questions
        by_name = {
            candidates.BASE_TOP_LABEL: self.predictions[0].labels,
            candidates.COMMONEST: [candidates.commonest(self.labels).text] * len(questions),
        }
        if self.eval_set.has_images:
            note(f"The {candidates.TF_IDF} baseline is left out, since it can't see the images.")
        elif training := self.eval_set.training:
            try:
                with in_working_folder(self.tuned[0].run):
                    by_name[candidates.TF_IDF] = candidates.tf_idf_answers(training, questions)
            except MissingPackage as error:
                note(str(error))
        predictions = []
        for name, texts in by_name.items():
            scored = self._scores(self._label_answers(texts))
            baseline = Predictions(name, "baseline", answers=texts, scores=scored, labels=texts)
            predictions.append(baseline)
        return predictions

    def conclude(self) -> dict[str, Any]:
        options = self.options
        settings: tuple[object, ...] = (options.answer_regex, options.max_tokens, str(self.dtype))
        of_rewards = {}
        if self.task:
            settings += (self.task.settings,)
            of_rewards[REWARD] = (*settings, self.task.reward_settings)
        figures = Figures(
            self.eval_set,
            self.reader,
            models=[each for each in self.predictions if each.role != "baseline"],
            baselines=[each for each in self.predictions if each.role == "baseline"]
            + self._simple_classifiers(),
            labels=self.labels,
            metric=self.metric,
            settings={"loss": str(self.dtype), **of_rewards}
            | {metric.name: (*settings, metric.digest) for metric in self.metrics},
        )
        out = self._out()
        result: dict[str, Any] = figures.result() | {"max_tokens": self.max_tokens, "answers": None}
        scores.show(result)
        answers = list(map(figures.answer_row, range(len(self.eval_set.questions))))
        if answers:
            result["answers"] = str(answers_beside(out))
        write_results(out, result, answers)
        if answers:
            log.info(f"Every answer: {answers_beside(out)}")
        log.info(f"Scores: {out}")
        if (run := self.tuned[0].run) and not options.out:
            with warning_on_failure("The run's verdict and report do not have these scores."):
                self._add_to_history(run, figures, out.stem)
                for example in result["examples"]:
                    thumbnails.keep(run.folder, example)
                log.info(f"Report: {write_report(run.folder)}")
        return result

    def _add_to_history(self, run: Run, figures: Figures, name: str) -> None:
        """Keeps the figures by record, so that the run's verdict and best step go by them too."""
        start = "reference" if "started_from" in run.record else "base"
        measurements = []
        for model in (*figures.models, *figures.baselines):
            if model.name in self.runs and self.runs[model.name].record["id"] == run.record["id"]:
                measurements += figures.history_measurements(model, self.runs[model.name].step)
            elif model.role == start or model.name == candidates.STARTING_ADAPTER:
                measurements += figures.history_measurements(model, step=0)
            elif model.role in ("base", "baseline"):
                measurements += figures.history_measurements(model, step=None)
        before = best_of_run(run.folder, run.record["id"])
        rows = [json.dumps({"run": run.record["id"], **each.as_row()}) for each in measurements]
        with atomic(run.folder / EVALUATE_FOLDER / f"{int(name):06}.jsonl", new=True) as partial:
            partial.write_text("".join(f"{row}\n" for row in rows))
        best = best_of_run(run.folder, run.record["id"])
        if best and before and best.checkpoint != before.checkpoint:
            log.info(f"{run.folder} now stands for {best.description}.")
