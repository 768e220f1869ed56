"""Runs the base and each checkpoint over one exam, one model in memory at a time."""

import gc
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune.backends.runtime import Runtime
from finetune.errors import UserError, log, warning_on_failure
from finetune.files import atomic, require_space
from finetune.inference.generation import Answers
from finetune.inference.generator import Generator, Sampling
from finetune.inference.saved_model import SavedModel, load_engine, usual_dtype
from finetune.run import scores
from finetune.run.folder import require_writable
from finetune.run.report import write_report
from finetune.scoring.answers import Judge, compile_answer_regex
from finetune.scoring.exam import Exam, exam_from, held_out_exam
from finetune.scoring.figures import Attempt, Figures
from finetune.scoring.losses import sample_losses
from finetune.scoring.options import Options, answers_beside
from model.batch import Sample

_TREE_TOKENS = 2**22  # that are sent to the ranks and cut at once
_SPARE_TOKENS = 16  # beside twice the longest reference


def evaluate(runtime: Runtime, options: Options) -> dict[str, Any]:
    """Every rank calls it, and gets what is written."""
    desk = _Desk(options)
    count, longest, max_tokens = runtime.from_rank0(desk.prepare)
    is_first = runtime.rank == 0
    models = desk.models if is_first else [SavedModel(None, None)] * count
    wanted_dtype = runtime.from_rank0(lambda: desk.dtype)
    dtype = usual_dtype(runtime, models[0], wanted_dtype)
    for number, saved in enumerate(models):
        if is_first:
            log.info(f"Scoring {desk.names[number]}")
        losses, answers = _sit(runtime, desk, saved, dtype, longest, max_tokens)
        gc.collect()  # an engine's modules refer to each other
        runtime.free_cache()
        if is_first:
            desk.mark(number, losses, answers)
    return runtime.from_rank0(desk.conclude)


def _sit(
    runtime: Runtime,
    desk: "_Desk",
    saved: SavedModel,
    dtype: torch.dtype,
    longest: int,
    max_tokens: int,
) -> tuple[np.ndarray, Answers]:
    # Merged in 16 bits, an adapter would be rounded otherwise than it was in training.
    merge = dtype == torch.float32
    engine = load_engine(runtime, saved, dtype, merge=merge, longest_pass=longest, for_many=True)
    groups = iter(desk.sample_groups() if runtime.rank == 0 else [])
    losses = []
    while samples := runtime.from_rank0(lambda: next(groups, None)):
        losses.append(sample_losses(engine, samples))
    prompts = [question.prompt for question in desk.exam.questions] if runtime.rank == 0 else []
    answers: Answers = []
    for more in Generator(engine, saved, Sampling(max_tokens)).answer_all(prompts):
        answers += more
        if len(answers) < len(prompts):
            log.info(f"  answered {len(answers):,} of {len(prompts):,}")
    return np.concatenate(losses), answers


class _Desk:
    """Rank 0's side: it opens the files, marks the answers and writes the result."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.attempts: list[Attempt] = []

    @cached_property
    def _tuned(self) -> list[SavedModel]:
        """On the first one's base, which each then checks that it was trained on."""
        options = self.options
        first = options.checkpoints[0] if options.checkpoints else None
        others = options.checkpoints[1:]
        saved = SavedModel(options.model, first, options.step)
        model = options.model or saved.base.files.name
        return [saved, *(SavedModel(model, other, options.step) for other in others)]

    @cached_property
    def models(self) -> list[SavedModel]:
        if not self.options.checkpoints:
            return self._tuned
        return [self._tuned[0].untrained(), *self._tuned]

    @cached_property
    def names(self) -> list[str]:
        names = [self._tuned[0].base.files.name]
        for path, saved in zip(self.options.checkpoints, self.models[1:], strict=True):
            name = f"{saved.run.folder} step {saved.run.step}" if saved.run else str(path)
            if name in names:
                raise UserError(f"{name} is given twice, or is the base itself. Leave it out.")
            names.append(name)
        return names

    @property
    def dtype(self) -> str | None:
        run = self._tuned[0].run
        return self.options.dtype or (run.facts["config"]["dtype"] if run else None)

    @cached_property
    def exam(self) -> Exam:
        options = self.options
        asks = not options.loss_only
        if options.data is None:
            return held_out_exam(self._tuned, asks)
        return exam_from(options.data, options.columns, options.seq_len, self._tuned, asks)

    @cached_property
    def judge(self) -> Judge:
        return Judge(self._tuned[0].codec, compile_answer_regex(self.options.answer_regex))

    @cached_property
    def max_tokens(self) -> int:
        longest = max((question.reference_tokens for question in self.exam.questions), default=0)
        return self.options.max_tokens or 2 * longest + _SPARE_TOKENS

    def _out(self) -> Path:
        run = self._tuned[0].run
        return self.options.out or scores.next_path(run.folder if run else Path())

    def prepare(self) -> tuple[int, int, int]:
        """How many models there are, the longest pass, and the longest answer."""
        for saved, name in zip(self._tuned[1:], self.names[2:], strict=True):
            if saved.codec.identity != self.judge.codec.identity:
                raise UserError(
                    f"{name} has another tokenizer or chat template than {self.names[1]}, so "
                    "their losses can't be compared. Evaluate each by itself."
                )
        require_writable(self._out().parent, "--out")
        exam = self.exam
        references = [self.judge.plain(question.reference.written) for question in exam.questions]
        if self.judge.regex and not any(map(self.judge.extracted, references)):
            log.warning(
                "--answer_regex matches no reference, so what it finds in an answer must equal "
                "the whole reference."
            )
        size = sum(map(len, references)) * (1 + len(self.models))
        require_space(self._out(), size, "the answers")
        longest = max(int(part.column("length").max()) for part in exam.parts)
        run = self._tuned[0].run
        if run and not self.options.seq_len:  # which decides how some models must run
            longest = run.facts["config"]["seq_len"]
        return len(self.names), longest, self.max_tokens

    def sample_groups(self) -> list[list[Sample]]:
        groups: list[list[Sample]] = [[]]
        tokens = 0
        for part in self.exam.parts:
            for sample in part.samples():
                if tokens > _TREE_TOKENS:
                    groups.append([])
                    tokens = 0
                groups[-1].append(sample)
                tokens += len(sample[0])
        return groups

    def mark(self, number: int, losses: np.ndarray, answers: Answers) -> None:
        name = self.names[number]
        texts = [self.judge.codec.decode(answer) for answer in answers]
        pairs = zip(texts, self.exam.questions, strict=True)
        marks = [self.judge.marks(text, question.reference) for text, question in pairs]
        cut_off = sum(len(answer) == self.max_tokens for answer in answers)
        trained = self.models[number].trained
        checkpoint = str(trained.origin) if trained and number else None
        if not np.isfinite(losses).all():
            log.warning(f"The loss of {name} is not finite. Try --dtype float32.")
        self.attempts.append(Attempt(name, checkpoint, losses, texts, marks, cut_off))

    def conclude(self) -> dict[str, Any]:
        figures = Figures(self.exam, self.judge, self.attempts)
        out = self._out()
        result = figures.result() | {"max_tokens": self.max_tokens, "answers": None}
        scores.show(result)
        if self.exam.questions:
            rows = map(figures.answer_row, range(len(self.exam.questions)))
            _write(answers_beside(out), [json.dumps(row, ensure_ascii=False) for row in rows])
            result["answers"] = str(answers_beside(out))
            log.info(f"Every answer: {answers_beside(out)}")
        _write(out, [json.dumps(result, indent=2, ensure_ascii=False)])
        log.info(f"Scores: {out}")
        if (run := self._tuned[0].run) and not self.options.out:
            with warning_on_failure("The run's report does not show these scores."):
                log.info(f"Report: {write_report(run.folder)}")
        return result


def _write(path: Path, lines: list[str]) -> None:
    with atomic(path, new=True) as partial:
        text = "".join(f"{line}\n" for line in lines)
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
