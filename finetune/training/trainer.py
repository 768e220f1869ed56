"""One run, from a checked config to its report."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from finetune.backends.launch import before_abrupt_exit, before_fatal_signal
from finetune.backends.runtime import Runtime
from finetune.batching.scheduler import BatchSchedule, Trunk
from finetune.checkpoint.history import Progress
from finetune.config.schema import Config
from finetune.engine.engine import Engine
from finetune.engine.loading import build_engine, load_base, load_trained
from finetune.engine.self_checks import choose_attention, compiles_correctly
from finetune.errors import Failure, log, warning_on_failure
from finetune.objectives import objective_for
from finetune.objectives.objective import Objective, RunContext
from finetune.parallel.settings import Settings
from finetune.planning.plan import Plan
from finetune.report.run_report import write_report
from finetune.report.verdict import summarise
from finetune.run.folder import RunFolder
from finetune.run.launch import Launch, tolerant_output
from finetune.run.monitor import Monitor
from finetune.run.saving import Checkpointer
from finetune.run.writer import CheckpointWriter, ServingFiles, lacks_serving_files
from finetune.training.evaluator import Evaluator, score_original
from finetune.training.job import Job, RunFiles, Start, copy_to_other_machines
from finetune.training.loop import Diverged, Ending, Loop, Stepper
from finetune.training.out_of_memory import advice_if_out_of_memory, recomputing_until_it_fits
from finetune.training.preflight import Preflight
from finetune.training.steps import DataSteps, StepSource
from finetune.training.stopping import StopRequest
from finetune.weights.base import BaseModel
from model.batch import forest
from model.kernels.attention import DenseAttention, ForestAttention, TiledAttention
from model.sample import Sample


def warm_up(engine: Engine, objective: Objective, evaluates: bool) -> None:
    """Runs passes of padding, and changes nothing.

    One graph should serve both lengths. A part that it doesn't serve is compiled for any length
    when it meets the second.
    """
    settings = engine.settings
    if not settings.has_compiled_kernels:
        return
    lengths = {engine.padded_length(settings.pack_size), engine.padded_length(1)}
    count = settings.microbatches if engine.layout.pipeline > 1 else 1
    scale = engine.runtime.device.upload(torch.ones(1))[0]
    for length in sorted(lengths, reverse=True):
        schedule = BatchSchedule([forest([]).padded(length)] * count)
        if settings.keeps_trunks and length == min(lengths):
            chain = np.zeros(length + 2, dtype=np.int64)
            branch = forest([Sample(chain, chain == 0)]).behind(1)
            schedule = BatchSchedule(
                [*schedule.batches, branch], {0: Trunk(tokens=1, last_branch=1)}
            )
        engine.train(schedule, objective, scale, objective.extra_pass(schedule))
        engine.clear_gradients()
        if evaluates:
            engine.evaluate(schedule, objective, objective.extra_pass(schedule))
            engine.release()


def start_engine(
    config: Config, plan: Plan, runtime: Runtime, keeps_trunks: bool = False
) -> Engine:
    """Its parameters are still empty."""
    blueprint = plan.blueprint
    attention: type[ForestAttention] = DenseAttention
    if not plan.static_shapes:
        attention = choose_attention(
            runtime, blueprint.backbone, blueprint.dtype, plan.most_keys, keeps_trunks
        )
    settings = Settings(
        layout=plan.layout,
        attention=attention,
        pack_size=plan.tokens,
        microbatches=plan.microbatches,
        recomputed_blocks=plan.recomputed_blocks,
        offload=plan.offload,
        keep_gathered=plan.keep_gathered,
        static_shapes=plan.static_shapes,
        graph_per_microbatch=bool(config.records_per_step)
        and runtime.backend.static_shapes
        and plan.layout.pipeline == 1,
        keeps_trunks=keeps_trunks,
        compile=_wants_compiling(config, plan, attention),
    )
    if settings.compile and not compiles_correctly(runtime, blueprint, settings):
        settings = replace(settings, compile=False)
    return build_engine(blueprint, runtime, settings)


def _wants_compiling(config: Config, plan: Plan, attention: type[ForestAttention]) -> bool:
    if config.compile != "auto":
        return config.compile
    fell_back = attention is TiledAttention  # which would cut every compiled block in two
    can_pad = plan.blueprint.backbone.uses_our_attention
    return plan.backend.compiles and can_pad and not fell_back


@dataclass(frozen=True)
class Result:
    run_dir: Path
    step: int
    stopped_by: int  # a signal's number, or 0 if the run is finished


def train(
    config: Config,
    runtime: Runtime,
    *,
    config_file: Path | None = None,
    objective: Objective | None = None,
    source: StepSource | None = None,
    open_base: Callable[[str], BaseModel] | None = None,
    stop: StopRequest | None = None,
) -> Result:
    """Trains one run, or resumes it. A collective.

    `objective`, `source` and `open_base` take the place of the config's loss, steps and model.
    """
    objective = objective or objective_for(config)
    source = source or DataSteps()
    stop = stop or StopRequest()
    preflight = Preflight(config, runtime, open_base)
    with tolerant_output(), ExitStack() as stack:
        if runtime.rank == 0:
            stack.enter_context(closing(preflight.folder))
        if runtime.traces_only:
            _trace_graphs(preflight, objective, source)
            return Result(Path(config.run_dir), step=0, stopped_by=0)

        launch = None
        if runtime.rank == 0:
            launch = stack.enter_context(closing(Launch(preflight.folder)))
            stack.enter_context(before_abrupt_exit(launch.failed))
            stack.enter_context(before_fatal_signal(launch.interrupted))
        with _failures_recorded(launch, runtime):
            ending = _train(preflight, launch, objective, source, config_file, stop)
        run_dir = runtime.from_rank0(lambda: preflight.folder.path)
    return Result(run_dir, ending.step, ending.stopped_by)


@contextmanager
def _failures_recorded(launch: Launch | None, runtime: Runtime) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if launch:
            launch.interrupted(signal.SIGINT)
        raise
    except Exception as error:
        if launch:
            launch.failed(Failure.of(error))
        if isinstance(error, Diverged):
            runtime.barrier()  # the first rank to end would cut off the trackers and the mirror
        raise


def _train(
    preflight: Preflight,
    launch: Launch | None,
    objective: Objective,
    source: StepSource,
    config_file: Path | None,
    stop: StopRequest,
) -> Ending:
    runtime = preflight.runtime
    if launch:
        launch.look_at_mirror(preflight.config)
    job = _prepare_job(preflight, objective, source)
    config = preflight.config
    start = runtime.from_rank0(lambda: preflight.open_run(job, config_file))
    files = None
    writer = None
    if launch:
        files = preflight.files
        writer = _open_writer(config, job, start, files, launch)
        launch.start_mirroring()
    runtime.barrier()  # that may have taken long

    if start.finished is not None:
        ending = Ending(start.finished)
    else:
        with advice_if_out_of_memory(config, job.plan, runtime):
            if objective.is_cross_entropy:
                score_original(job, files, runtime)
            engine = _load_engine(preflight, job)
            if not start.resume:
                _load_starting_point(preflight, engine)
            seconds = objective.start(_context(preflight, engine, job, start))
            stepper = Stepper(config, engine, objective, job.steps)
            checkpointer = Checkpointer(
                config,
                engine,
                stepper.optimizer,
                writer,
                job.adapter_info,
                start.run_id,
                preflight.frozen,
            )
            ending = _run_steps(job, source, stepper, checkpointer, start, seconds, files, stop)

    with stop:  # a scheduler's next signal must not cut the last upload short
        if launch and writer:
            _conclude(config, launch.folder, start, ending, job.steps)
            if not ending.stopped_by:
                launch.wait_for_mirror()
                writer.tidy()
            launch.ended(ending.stopped_by)
        # torchrun would kill rank 0 if another rank left first with a signal's status.
        runtime.barrier()
    return ending


def _prepare_job(preflight: Preflight, objective: Objective, source: StepSource) -> Job:
    """Rank 0 fills in the keys that the config leaves out, and every rank takes its values."""
    job = preflight.runtime.from_rank0(lambda: preflight.prepare_job(objective, source))
    preflight.config = job.data.config
    return job


def _open_writer(
    config: Config, job: Job, start: Start, files: RunFiles, launch: Launch
) -> CheckpointWriter:
    """First completes the newest checkpoint, if the last launch saved only its state."""
    serving = ServingFiles(config, files.base, job.adapter_info)
    if start.resume and lacks_serving_files(start.resume.manifest) and not config.no_ckpt:
        serving.add_to(start.resume)
    return CheckpointWriter(config, files.folder, serving, launch.folder_changed)


def _load_engine(preflight: Preflight, job: Job) -> Engine:
    config = preflight.config
    runtime = preflight.runtime
    is_first = runtime.rank == 0
    for _, cache in job.data.sources:
        copy_to_other_machines(cache, runtime)
    engine = start_engine(config, job.plan, runtime, job.workload.keeps_trunks)
    weights = preflight.weights_to_load(job.adapter_info) if is_first else None
    load_base(engine, weights, config.seed)
    return engine


def _load_starting_point(preflight: Preflight, engine: Engine) -> None:
    if preflight.config.init_from:
        load_trained(engine, preflight.starting_tensors)
        preflight.starting_tensors = None  # which lets its run prune it again


def _context(preflight: Preflight, engine: Engine, job: Job, start: Start | None) -> RunContext:
    """Returns what the objective may use. A run that only traces its graphs has no `start`."""
    resume = start.resume if start else None

    def load_starting_point() -> None:
        if resume:  # a new run has loaded it already
            engine.runtime.from_rank0(lambda: preflight.reopen_start(job.plan.blueprint))
            _load_starting_point(preflight, engine)

    return RunContext(
        engine=engine,
        data=job.data,
        scheduler=job.workload.scheduler,
        evaluation_scheduler=job.workload.evaluation_scheduler,
        most_keys=job.plan.most_keys,
        steps_done=resume.progress.step if resume else 0,
        folder=preflight.folder if start and engine.runtime.rank == 0 else None,
        load_starting_point=load_starting_point,
    )


def _run_steps(
    job: Job,
    source: StepSource,
    stepper: Stepper,
    checkpointer: Checkpointer,
    start: Start,
    start_up_seconds: dict[str, float],
    files: RunFiles | None,
    stop: StopRequest,
) -> Ending:
    config = stepper.config
    engine = stepper.engine
    runtime = engine.runtime
    progress = Progress(step=0, eval_loss=None, evaluation_owed=True)
    if start.resume:
        log.info(f"Resuming from {start.resume.path}")
        checkpointer.restore(start.resume)
        progress = start.resume.progress
    runtime.end_graph()
    evaluator = Evaluator(job, engine, stepper.objective, files.held_out if files else None)
    compile_graphs = partial(warm_up, engine, stepper.objective, config.evaluates)
    recomputing_until_it_fits(config, engine, compile_graphs)

    with stop, ExitStack() as stack:
        monitor = None
        if files:
            monitor = Monitor(
                config, runtime, files.codec, files.folder, job.steps, progress, job.prompt_texts
            )
            stack.enter_context(closing(monitor))
        loop = Loop(
            config,
            job,
            source,
            stepper,
            evaluator,
            checkpointer,
            monitor,
            start.evaluations,
            start_up_seconds,
        )
        try:
            ending = loop.run(progress, stop)
        except Exception:
            if checkpointer.writer:
                checkpointer.writer.close()
            raise
        if monitor:
            monitor.outcome = "stopped" if ending.stopped_by else "finished"
        return ending


def _conclude(config: Config, folder: RunFolder, start: Start, ending: Ending, steps: int) -> None:
    run_dir = folder.current()
    if ending.stopped_by:
        name = signal.Signals(ending.stopped_by).name
        sequel = "Run the same command to go on"
        if config.no_ckpt:
            sequel = "Nothing is saved, since no_ckpt is set"
        elif run_dir != Path(config.run_dir):
            sequel += f", with --run_dir {run_dir}"
        log.info(f"Stopped by {name} after step {ending.step}. {sequel}.")
    else:
        folder.finish(ending.step)
        if start.finished:
            log.info(f"This run has already finished its {ending.step:,} steps.")
        elif ending.step < steps:
            log.info(
                f"Stopped early at step {ending.step:,} of {steps:,}, after "
                f"{config.early_stopping} evaluation(s) without a new best."
            )
        else:
            log.info(f"Finished {ending.step:,} steps.")
        with warning_on_failure("There is no summary."):
            summarise(run_dir, folder.record)
    with warning_on_failure(f"There is no report. To try again: finetune report {run_dir}"):
        report = write_report(run_dir)
        if not ending.stopped_by:
            log.info(f"Report: {report}")


def _trace_graphs(preflight: Preflight, objective: Objective, source: StepSource) -> None:
    """Shows a compiler every graph of the run. Values are dummies, so none is judged or saved."""
    job = _prepare_job(preflight, objective, source)
    engine = _load_engine(preflight, job)
    objective.start(_context(preflight, engine, job, start=None))
    stepper = Stepper(preflight.config, engine, objective, job.steps)
    engine.runtime.end_graph()
    evaluator = Evaluator(job, engine, objective, held_out=None)
    evaluator.scores()
    evaluator.answers(step=0)
    for step in source.steps(job, engine, objective, done=0):
        stepper.train(step)
    engine.runtime.barrier()
