"""Evaluation during a run: the validation loss, generated answers, and the baseline to beat."""

import gc
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, takewhile

import numpy as np
import torch
from torch import Tensor

from finetune.backends.runtime import Runtime
from finetune.checkpoint.history import Row
from finetune.data.dataset import Dataset
from finetune.data.items import constant_system_prompt, conversations_in
from finetune.data.packing import Pack, by_source, evaluation_chunks
from finetune.engine.engine import Engine
from finetune.errors import log, warning_on_failure
from finetune.inference.bits_per_byte import (
    NOT_COMPARED,
    UnextendedModel,
    bits_per_byte,
    target_bytes,
)
from finetune.inference.generator import Context, prompt_tokens
from finetune.inference.losses import Scores, losses_of
from finetune.inference.sampler import Sampler, Vocabulary, sampler_within
from finetune.inference.sampling import Sampling
from finetune.inference.saved_model import SavedModel, load_engine
from finetune.inference.scheduler import Request
from finetune.objectives.objective import Objective, counts_of
from finetune.significance import BITS, Measurement
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Message
from finetune.training.compilation import can_compile_blocks
from finetune.training.job import Job, RunFiles
from finetune.training.validation import Answers, HeldOut
from finetune.weights import lineage
from finetune.weights.base import BaseModel

_LONGEST_HELD_OUT_PROMPT = 600  # characters of its last turn


@dataclass(frozen=True)
class Findings:
    """What rank 0 records of an evaluation, beside its loss."""

    row: Row  # the metrics under their keys, and the one that decides under `metric` and `score`
    measurements: list[Measurement]
    rollouts: list[Row] = field(default_factory=list)

    @staticmethod
    def of(metrics: list[Measurement], deciding: str, others: list[Measurement]) -> "Findings":
        row: Row = {f"eval_{metric.figure}": metric.value for metric in metrics}
        found = [metric for metric in metrics if metric.figure == deciding]
        if found:
            row |= {"metric": deciding, "score": found[0].value}
        return Findings(row, [*others, *found])


def sampler_for(job: Job, engine: Engine, sampling: Sampling, vocabulary: Vocabulary) -> Sampler:
    """Returns a sampler whose memory is what a step's activations leave free. A collective."""
    runtime = engine.runtime
    free = runtime.from_rank0(lambda: job.plan.free_between_steps(runtime.capacity()))
    config = job.data.config
    may_compile = engine.settings.compile
    if config.objective.generates and config.compile == "auto":
        # Decoding may repay the wait where training doesn't, and the sampler counts its own steps.
        may_compile = can_compile_blocks(job.plan)
    return sampler_within(free, engine, sampling, vocabulary, config.share_prefixes, may_compile)


class Evaluator:
    def __init__(
        self, job: Job, engine: Engine, objective: Objective, held_out: HeldOut | None
    ) -> None:
        self.held_out = held_out  # on rank 0 only
        self.job = job
        self.engine = engine
        self.objective = objective
        self.packs = job.data.eval_packs()

    @property
    def has_work(self) -> bool:
        return bool(self.packs or self.job.prompts)

    def scores(self, step: int) -> Scores | None:
        """Returns the objective's loss and metrics on the validation set, if any. A collective."""
        if not self.packs:
            return None
        runtime = self.engine.runtime
        sources = by_source(self.packs)
        rows, losses = zip(*map(self._local_sums, sources.values()), strict=True)
        sums = runtime.sum_over_ranks(torch.stack(rows))
        runtime.end_graph()
        sums = sums.cpu()
        scores = Scores.of(self.objective, counts_of(self.packs), sums.sum(0).tolist())
        if len(sources) > 1:
            for (name, packs), row in zip(sources.items(), sums.tolist(), strict=True):
                scores.by_source[name] = Scores.of(self.objective, counts_of(packs), row).loss
        for rank_losses in runtime.from_all_ranks(losses):
            for name, by_row in zip(sources, rank_losses, strict=True):
                scores.by_row.setdefault(name, Counter()).update(by_row)
        self.engine.release()
        if self.held_out and self.objective.is_cross_entropy:
            return self._with_bits(scores, self.held_out.target_bytes)
        return scores

    def _local_sums(self, packs: list[Pack]) -> tuple[Tensor, dict[int, float]]:
        """Returns this rank's sums for one source, (1 + metrics,), and its losses by cache row."""
        engine, objective = self.engine, self.objective
        scheduler = self.job.workload.evaluation_scheduler
        sums = engine.runtime.device.upload(torch.zeros(1 + len(objective.metric_names)))
        by_row: dict[int, float] = defaultdict(float)
        for group in evaluation_chunks(packs, scheduler.ranks):
            samples = objective.samples_of(group)
            objective.require_values(samples)
            schedule = scheduler.schedule(samples, engine.sharding.data_rank)
            more, by_sample = engine.evaluate(schedule, objective, objective.extra_pass(schedule))
            sums = sums + more
            engine.runtime.end_graph()
            rows = np.concatenate([pack.rows for pack in group])
            for numbers, losses in zip(schedule.local_samples, by_sample, strict=False):
                values = [] if losses is None else losses.cpu().tolist()  # with padding at the end
                for row, loss in zip(rows[numbers].tolist(), values, strict=False):
                    by_row[row] += loss
        return sums, by_row

    def _with_bits(self, scores: Scores, sizes: list[np.ndarray]) -> Scores:
        """Adds bits per byte to `scores`. `sizes` has the targets' bytes, for each source."""
        parts = self.job.data.evaluation
        bits_by_source = {}
        for part, size in zip(parts, sizes, strict=True):
            loss = scores.by_source.get(part.source.name)
            if loss and (bits := bits_per_byte(loss * part.targets, int(size.sum()))):
                bits_by_source[part.source.name] = bits
        total = scores.loss * sum(part.targets for part in parts)
        overall = bits_per_byte(total, int(np.concatenate(sizes).sum()))
        return replace(scores, bits_per_byte=overall, bits_by_source=bits_by_source)

    @cached_property
    def _greedy_sampler(self) -> Sampler:
        return sampler_for(self.job, self.engine, Sampling(), self.job.vocabulary)

    def answers(self, step: int) -> tuple[Answers, Answers]:
        """Returns answers to the sample prompts, and to any scored at this step. A collective.

        They are generated together, since a step of decoding costs little more for more rows.
        """
        job = self.job
        requests = [Request(prompt, job.data.config.sample_max_tokens) for prompt in job.prompts]
        if step in job.scoring.steps:
            requests += map(Request, job.scoring.prompts, job.scoring.limits)
        batches = self._greedy_sampler.answer_all(requests) if requests else []
        answers = [completion.content for batch in batches for (completion,) in batch]
        return answers[: len(job.prompts)], answers[len(job.prompts) :]

    def findings(self, step: int, scores: Scores, answers: Answers) -> Findings:
        """Scores the answers, and measures the loss by record. Rank 0 only."""
        held_out = self.held_out
        assert held_out
        metrics = held_out.scores(step, answers) if answers else []
        others = held_out.losses(step, scores.by_row) + (held_out.baselines() if step == 0 else [])
        return Findings.of(metrics, held_out.metrics[0].name if metrics else "", others)


def sample_prompts(data: Dataset, codec: Codec, base: BaseModel) -> list[tuple[str, list[int]]]:
    """Returns the text and the tokens of each prompt that is answered at every evaluation."""
    config = data.config
    context = Context.of(base, config.longest_sample)
    context.require_room_for(config.sample_max_tokens, "sample_max_tokens")
    system = constant_system_prompt(data.train) if config.sample_prompts else None
    opening = [Message("system", system)] if system else []
    prompts = [
        (text, prompt_tokens(codec, [*opening, Message("user", text)], context))
        for text in config.sample_prompts
    ]
    return prompts + list(islice(_held_out_prompts(data, codec), config.held_out_samples))


def _held_out_prompts(data: Dataset, codec: Codec) -> Iterator[tuple[str, list[int]]]:
    """Yields the opening of each held-out conversation that is short enough to show."""
    seen: set[tuple[object, ...]] = set()  # each text, with its images
    for part in data.evaluation:
        for _, conversation in conversations_in(part):
            opening = list(takewhile(lambda turn: turn.role != "assistant", conversation.messages))
            text = opening[-1].content
            asked = replace(conversation, messages=opening)
            is_repeated = (text,) in seen and not asked.images
            if is_repeated or not 0 < len(text) <= _LONGEST_HELD_OUT_PROMPT:
                continue
            tokens = codec.prompt(asked)
            shown = text, *dict.fromkeys(token for token in tokens if token < 0)
            if shown not in seen:
                seen.add(shown)
                yield text, tokens


def score_original(job: Job, files: RunFiles | None, runtime: Runtime) -> None:
    """Notes in run.json how the model scored before its vocabulary was extended. A collective.

    It loads that model, so call it before the run's own is loaded.
    """
    original = _open_original(job, files, runtime) if files else None
    parts = job.data.evaluation
    in_pieces = [pieces for part in parts for pieces in original.samples(part)] if original else []
    samples = [piece for pieces in in_pieces for piece in pieces]
    longest = runtime.from_rank0(lambda: max(map(len, samples), default=0))
    if not longest:
        return
    saved = original.saved if original else SavedModel(None, None)
    dtype = job.plan.blueprint.dtype
    engine = load_engine(runtime, saved, dtype, longest_microbatch=longest, for_many=True)
    losses = losses_of(engine, samples)
    del engine
    gc.collect()  # an engine's modules refer to each other
    runtime.free_cache()
    if not (original and files):
        return

    owners = [number for number, pieces in enumerate(in_pieces) for _ in pieces]
    stops = np.cumsum([len(part.rows) for part in parts])
    sizes = [target_bytes(original.saved.codec, sample) for sample in samples]
    sums_by_part, sizes_by_part = (
        np.split(np.bincount(owners, values, stops[-1]), stops[:-1]) for values in (losses, sizes)
    )
    bits = bits_per_byte(float(losses.sum()), sum(sizes))
    bits_by_source = {
        part.source.name: bits_per_byte(float(sums.sum()), int(size.sum()))
        for part, sums, size in zip(parts, sums_by_part, sizes_by_part, strict=True)
    }
    files.folder.note(
        original={"name": original.name, "bits_per_byte": bits, "by_source": bits_by_source}
    )
    if bits:
        log.info(f"To beat: {original.name}, from before the extension, at {bits:.4f} bits a byte")
        in_bits = [sums / math.log(2) for sums in sums_by_part]
        measurements = files.held_out.measurements(BITS, in_bits, sizes_by_part)
        files.held_out.original = [replace(each, baseline=original.name) for each in measurements]


def _open_original(job: Job, files: RunFiles, runtime: Runtime) -> UnextendedModel | None:
    stage = lineage.before_extension(files.base)
    is_scored = files.folder.record.get("original", {}).get("bits_per_byte")
    if stage is None or is_scored or not job.data.evaluation:
        return None
    files.folder.note(original={"name": stage["model"]})
    if not runtime.backend.static_shapes:  # or it would compile graphs of its own
        with warning_on_failure(NOT_COMPARED):
            return UnextendedModel(stage, files.base, job.adapter_info)
    return None
