"""The training loop. The same on every device and in every layout."""

import itertools
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.config.schema import Config
from finetune.data.packing import Pack, scramble
from finetune.errors import UserError
from finetune.inference.generation import generate
from finetune.parallel.engine import Engine
from finetune.parallel.optimizer import Optimizer, schedule
from finetune.parallel.passes import deal
from finetune.run.checkpoint import Checkpointer
from finetune.run.monitor import Monitor
from finetune.tokenizer.codec import Codec
from finetune.training.preflight import Job
from finetune.training.stopping import StopRequest
from model.batch import Batch, forest, upload

_NAMED_SAMPLES = 12


@dataclass
class Step:
    number: int
    packs: list[Pack]
    batches: list[Batch]  # this rank's
    epoch: float
    attended_pairs: int  # in this rank's batches
    # Stays on the device until needed: each microbatch's loss, the squared norm, computed tokens and attended pairs.
    outcome: Tensor | None = None


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


@dataclass
class Loop:
    config: Config
    job: Job
    engine: Engine
    optimizer: Optimizer
    checkpointer: Checkpointer
    monitor: Monitor | None  # these two on rank 0 only
    codec: Codec | None

    def __post_init__(self) -> None:
        self.runtime, self.ranks = self.engine.runtime, self.engine.layout.data
        self.packs_per_step = self.ranks * self.config.num_microbatches
        self.eval_packs = self.job.data.eval_packs()
        self.train_loss: float | None = None

    def run(self, done: int, stop: StopRequest) -> tuple[int, int]:
        """Returns the last step, and the signal that ended the run early, if one did."""
        config, unread, signal = self.config, list[Step](), 0
        if not self.job.resume or self.job.resume[1]["evaluation_owed"]:
            self._evaluate(done)
        started = time.perf_counter()
        for step in self._prefetched(done):
            self._train(step)
            unread.append(step)
            done, is_last = step.number, step.number == self.job.steps
            signal = 0 if is_last else self.runtime.max_over_ranks(stop.number)
            evaluates = is_last or _is_due(done, config.eval_freq)
            saves = (is_last or signal or _is_due(done, config.ckpt_freq)) and not config.no_ckpt
            logs = is_last or _is_due(done, config.log_freq)
            if logs or evaluates or saves or signal or len(unread) == 100:
                self._read(unread, started, logs)
                # After a signal there may be only seconds left, so the resumed run evaluates instead.
                eval_loss = self._evaluate(done) if evaluates and not signal else None
                if saves and self.runtime.results_are_real:
                    self.checkpointer.save(
                        done, done * self.packs_per_step, eval_loss, bool(evaluates and signal)
                    )
                unread, started = [], time.perf_counter()
            self.checkpointer.poll()
            if signal:
                break
        self.checkpointer.wait()
        return done, signal

    def _batches(self, packs: list[Pack], slots: int) -> list[Batch]:
        share = (
            self.config.share_prefixes and not self.engine.fixed_batches
        )  # a fixed size has nothing to gain
        own = deal(packs, self.ranks, self.engine.data_rank, slots)
        return [forest([] if index is None else packs[index].samples(), share) for index in own]

    def _steps(self, done: int) -> Iterator[Step]:
        stream, epoch_tokens = (
            self.job.data.packs(),
            sum(part.tokens for part in self.job.data.train),
        )
        seen = sum(pack.tokens for pack in itertools.islice(stream, done * self.packs_per_step))
        for number in range(done + 1, self.job.steps + 1):
            packs = list(itertools.islice(stream, self.packs_per_step))
            seen += sum(pack.tokens for pack in packs)
            batches = self._batches(packs, self.config.num_microbatches)
            pairs = sum(int((batch.positions.numpy() + 1).sum()) for batch in batches)
            yield Step(number, packs, batches, seen / epoch_tokens, pairs)

    def _prefetched(self, done: int) -> Iterator[Step]:
        steps = self._steps(done)
        with ThreadPoolExecutor(1) as reader:
            upcoming = reader.submit(next, steps, None)
            while step := upcoming.result():
                upcoming = reader.submit(next, steps, None)
                yield step

    def _train(self, step: Step) -> None:
        engine, slots = self.engine, self.config.num_microbatches
        # Dropout depends only on where the run stands, so a resumed run draws the same masks. Tensor ranks draw alike.
        place = self.runtime.rank // engine.layout.tensor if engine.mesh else engine.data_rank
        self.runtime.seed(
            int(scramble(np.array([place]), self.config.seed, step.number)[0] >> np.uint64(1))
        )
        counts_tokens = engine.stage_rank == 0 and engine.tensor_rank == 0
        work = [sum(map(len, step.batches)), step.attended_pairs]
        host = [
            1 / sum(pack.targets for pack in step.packs),
            *(n * counts_tokens / engine.layout.context for n in work),
        ]
        numbers = upload(torch.tensor(host), self.runtime.device)

        losses = engine.train(step.batches, numbers[0] * self.optimizer.loss_scale)
        placed = F.pad(
            losses, (engine.data_rank * slots, (self.ranks - 1 - engine.data_rank) * slots)
        )
        step.outcome = self.runtime.sum(
            torch.cat([placed, self.optimizer.squared_norm()[None], numbers[1:]])
        )
        rates = schedule(self.config.optim, step.number, self.job.steps)
        self.optimizer.step(step.outcome[-3].sqrt(), step.outcome.sum().abs() < math.inf, *rates)
        step.batches = []
        self.runtime.end_graph()

    def _read(self, steps: list[Step], started: float, logs: bool) -> None:
        """The one place where the host waits for the device."""
        tokens = flops = 0.0
        for step in steps:
            assert step.outcome is not None
            *losses, squared_norm, computed, pairs = step.outcome.tolist()
            if self.runtime.results_are_real:
                self._check_finite(step, losses, squared_norm)
            targets, step_tokens = (
                sum(p.targets for p in step.packs),
                sum(p.tokens for p in step.packs),
            )
            self.train_loss = sum(losses) / targets
            tokens, flops = (
                tokens + step_tokens,
                flops + self.engine.blueprint.flops(computed, targets, pairs),
            )
        if not self.monitor:
            return
        seconds = time.perf_counter() - started
        self.monitor.add_work(len(steps), seconds, tokens, flops)
        if logs:
            row = {
                "step": step.number,
                "loss": self.train_loss,
                "lr": schedule(self.config.optim, step.number, self.job.steps)[0],
                "grad_norm": math.sqrt(squared_norm) if math.isfinite(squared_norm) else None,
                "epoch": step.epoch,
                "tokens": step_tokens,
                "computed_tokens": round(computed),
                "target_tokens": targets,
                "flops": flops / len(steps),
                "step_seconds": seconds / len(steps),
            }
            self.monitor.train(
                row | (self.optimizer.counters() if self.optimizer.scales_loss else {})
            )

    def _check_finite(self, step: Step, losses: list[float], squared_norm: float) -> None:
        slots = self.config.num_microbatches
        if math.isfinite(sum(losses)):
            overflowed = (
                self.optimizer.scales_loss and self.optimizer.counters()["loss_scale"] > 2**-10
            )
            if (
                math.isfinite(squared_norm) or overflowed
            ):  # fp16 skips such a step, and lowers its scale
                return
        dealt = [
            index
            for rank in range(self.ranks)
            for index in deal(step.packs, self.ranks, rank, slots)
        ]
        faulty = [
            step.packs[i]
            for i, loss in zip(dealt, losses, strict=True)
            if i is not None and not math.isfinite(loss)
        ]
        places = [place for pack in faulty or step.packs for place in pack.places()]
        more = f"; and {len(places) - _NAMED_SAMPLES} more" if len(places) > _NAMED_SAMPLES else ""
        self.checkpointer.wait()
        self.runtime.barrier()
        raise UserError(
            f"Step {step.number} has a non-finite {'loss' if faulty else 'gradient'}, so it was not applied. "
            f"Its samples: {'; '.join(places[:_NAMED_SAMPLES])}{more}. "
            "Lower optim.lr, use dtype: bfloat16 or float32, or check them."
        )

    def _evaluate(self, step: int) -> float | None:
        loss = self._eval_loss() if self.eval_packs else None
        if loss is not None and not math.isfinite(loss) and self.runtime.results_are_real:
            self.checkpointer.wait()
            self.runtime.barrier()
            remedy = (
                "Lower optim.lr"
                if step
                else "Check the model with utils.verify, or use dtype: float32"
            )
            raise UserError(f"The evaluation loss at step {step} is non-finite. {remedy}.")
        if self.monitor and loss is not None:
            self.monitor.evaluation(step, loss, self.train_loss)
        if self.job.prompts:
            *_, answers = generate(
                self.engine.likeliest, self.job.prompts, self.job.stop_tokens, self.config.sample_max_tokens,
                self.runtime.device, self.engine.token_ranks, self.engine.static_shapes,
            )  # fmt: skip
            if self.monitor and self.codec:
                texts = (
                    self.codec.decode([t for t in answer if t < self.codec.size])
                    for answer in answers
                )
                self.monitor.samples(
                    step, list(zip(self.config.sample_prompts, texts, strict=True))
                )
        self.engine.release()
        return loss

    def _eval_loss(self) -> float:
        total = upload(torch.zeros(2), self.runtime.device)
        for start in range(0, len(self.eval_packs), self.ranks):
            total = total + self.engine.loss(
                self._batches(self.eval_packs[start : start + self.ranks], 1)[0]
            )
            self.runtime.end_graph()
        total = self.runtime.sum(total)
        self.runtime.end_graph()
        return total.tolist()[0] / sum(pack.targets for pack in self.eval_packs)
