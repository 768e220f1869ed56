"""One run, from a checked config to its report."""

import signal
from contextlib import ExitStack
from pathlib import Path

from finetune.backends.runtime import Runtime
from finetune.config.schema import Config
from finetune.errors import UserError, log
from finetune.parallel.engine import Engine, Settings
from finetune.parallel.loading import load_base
from finetune.parallel.optimizer import Optimizer
from finetune.parallel.token_copies import copy_to_other_machines
from finetune.planning.memory import GIB, Plan, advice, is_out_of_memory
from finetune.run.checkpoint import Checkpointer
from finetune.run.monitor import Monitor, summarise
from finetune.run.report import write_report
from finetune.training.loop import Loop
from finetune.training.preflight import Job, Preflight
from finetune.training.stopping import StopRequest


def build_engine(config: Config, plan: Plan, runtime: Runtime) -> Engine:
    kind = Engine
    if runtime.name == "xla":
        from finetune.parallel.xla import XlaEngine as kind
    elif plan.layout.pipeline > 1:
        from finetune.parallel.pipeline import PipelineEngine as kind
    settings = Settings(
        config.pack_size, config.num_microbatches, plan.recomputed_blocks, plan.keep_gathered, config.static_shapes,
        config.compile, check_compiled=True,
    )  # fmt: skip
    return kind(plan.blueprint, runtime, plan.layout, settings)


def _train(config: Config, runtime: Runtime, job: Job, lead: Preflight | None) -> tuple[int, int]:
    base, done = lead.base if lead else None, job.resume[1]["step"] if job.resume else 0
    for _, entry in job.data.sources:
        copy_to_other_machines(entry, runtime)
    engine = build_engine(config, job.plan, runtime)
    load_base(engine, base, config.seed)
    optimizer = Optimizer(engine, config.optim.weight_decay, config.max_norm)
    checkpointer = Checkpointer(config, optimizer, engine, base, job.recipe, job.run_id)
    if job.resume:
        log.info(f"Resuming from {job.resume[0]}")
        checkpointer.restore(*job.resume)
    runtime.end_graph()
    with StopRequest() as stop, ExitStack() as stack:
        monitor = (
            Monitor(config, runtime, job.run_id, job.steps, done or None)
            if lead and runtime.results_are_real
            else None
        )
        if monitor:
            stack.callback(monitor.close)
        return Loop(
            config, job, engine, optimizer, checkpointer, monitor, lead.codec if lead else None
        ).run(done, stop)


def train(config: Config, runtime: Runtime, config_file: Path | None = None) -> int:
    """Returns the exit status."""
    with ExitStack() as stack:
        lead = Preflight(config, runtime) if runtime.rank == 0 else None
        if lead:
            stack.callback(lead.folder.close)
        job: Job = runtime.from_rank0(lambda: lead.run(config_file))  # type: ignore[union-attr]
        try:
            step, stopped_by = (
                (job.steps, 0) if job.finished else _train(config, runtime, job, lead)
            )
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            plan = job.plan  # since it did not fit, the device has less room than the estimate
            remedy = advice(config, plan, min(runtime.capacity(), plan.total))
            raise UserError(
                f"Out of memory, in a run estimated at {plan.total / GIB:.1f} GiB a rank. {remedy}"
            ) from error
        if lead and runtime.results_are_real:
            if stopped_by:
                sequel = (
                    "Nothing is saved, since no_ckpt is set"
                    if config.no_ckpt
                    else "Run the same command to go on"
                )
                log.info(
                    f"Stopped by {signal.Signals(stopped_by).name} after step {step}. {sequel}."
                )
            else:
                lead.folder.finish()
                log.info(
                    f"This run has already finished its {step:,} steps."
                    if job.finished
                    else f"Finished {step:,} steps."
                )
                summarise(lead.folder.path, job.run_id)
            write_report(lead.folder.path)
        runtime.max_over_ranks(
            0
        )  # torchrun would kill rank 0 if another rank left first with a signal's status
    return 128 + stopped_by if stopped_by else 0
