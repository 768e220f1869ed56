"""One run, from a checked config to its report: `train`, its phases, and the engine's start-up."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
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
from finetune.engine.compiling import compiling
from finetune.engine.engine import Engine
from finetune.engine.loading import build_engine, drop_wrong_kernels, load_base, load_trained
from finetune.engine.self_checks import choose_attention, choose_softmax, compiles_correctly
from finetune.errors import Failure, RolloutFailed, log, warning_on_failure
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
from finetune.training.balancing import coefficient_of
from finetune.training.compilation import Compilation, can_compile_blocks, worth_compiling
from finetune.training.evaluator import score_original
from finetune.training.job import Start, copy_to_other_machines
from finetune.training.loop import Diverged, Ending, Loop, Stepper
from finetune.training.out_of_memory import advice_if_out_of_memory, recomputing_until_it_fits
from finetune.training.preflight import Preflight
from finetune.training.rollouts import RolloutSteps
from finetune.training.run_opener import RunOpener
from finetune.training.steps import DataSteps, StepSource
from finetune.training.stopping import StopRequest
from finetune.weights.base import BaseModel
from model.batch import forest
from model.images import ImageRules
from model.kernels.attention import DenseAttention, ForestAttention, TiledAttention
from model.sample import Sample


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
    source = source or (RolloutSteps() if config.objective.generates else DataSteps())
    stop = stop or StopRequest()
    preflight = Preflight(config, runtime, open_base)
    with tolerant_output(), ExitStack() as stack:
        if runtime.rank == 0:
            stack.enter_context(closing(preflight.folder))
        if runtime.traces_only:
            _Trainer(preflight, objective, source).trace_graphs()
            return Result(Path(config.run_dir), step=0, stopped_by=0)

        launch = None
        if runtime.rank == 0:
            launch = stack.enter_context(closing(Launch(preflight.folder)))
            stack.enter_context(before_abrupt_exit(launch.failed))
            stack.enter_context(before_fatal_signal(launch.interrupted))
        with _failures_recorded(launch, runtime):
            if launch:
                launch.look_at_mirror(config)
            ending = _Trainer(preflight, objective, source).run(launch, config_file, stop)
        run_dir = runtime.from_rank0(lambda: preflight.folder.path)
    return Result(run_dir, ending.step, ending.stopped_by)


class _Trainer:
    """One rank's part of a run. Only rank 0 has `files`, a `launch` and a `writer`."""

    def __init__(self, preflight: Preflight, objective: Objective, source: StepSource) -> None:
        """Prepares the job on rank 0, and adopts its completed config. A collective."""
        self.preflight = preflight
        self.objective = objective
        self.source = source
        self.runtime = preflight.runtime
        self.job = self.runtime.from_rank0(lambda: preflight.prepare_job(objective, source))
        self.config = preflight.config = self.job.data.config
        self.opener = RunOpener(preflight, self.job)
        self.files = preflight.files if self.runtime.rank == 0 else None
        self._start_up_seconds: dict[str, float] = {}  # of work that steps would otherwise do

    def run(self, launch: Launch | None, config_file: Path | None, stop: StopRequest) -> Ending:
        """Opens the run folder, trains any steps that remain, and reports. A collective."""
        start = self.runtime.from_rank0(lambda: self.opener.open(config_file))
        writer = None
        if launch:
            writer = self._open_writer(start, launch)
            launch.start_mirroring()
        self.runtime.barrier()  # rank 0 may have taken long

        if start.finished is not None:
            ending = Ending(start.finished)
        else:
            self._share_token_caches()
            with advice_if_out_of_memory(self.config, self.job.plan, self.runtime):
                if self.objective.is_cross_entropy:
                    score_original(self.job, self.files, self.runtime)
                engine = self._load_engine(start.resume.progress.step if start.resume else 0)
                if not start.resume:
                    self._load_init_from(engine)
                ending = self._train_steps(engine, start, writer, stop)

        with stop:  # a job scheduler's next signal must not cut the last upload short
            if launch and writer:
                _conclude(self.config, launch.folder, start, ending, self.job.steps)
                if not ending.stopped_by:
                    launch.wait_for_mirror()
                    writer.tidy()
                launch.ended(ending.stopped_by)
            # torchrun would kill rank 0 if another rank left first with a signal's status.
            self.runtime.barrier()
        return ending

    def _open_writer(self, start: Start, launch: Launch) -> CheckpointWriter:
        """Returns the writer, after completing a checkpoint that has only its training state."""
        config = self.config
        serving = ServingFiles(config, self.preflight.base, self.job.adapter_info)
        if start.resume and lacks_serving_files(start.resume.manifest) and not config.no_ckpt:
            serving.add_to(start.resume)
        return CheckpointWriter(config, self.preflight.folder, serving, launch.folder_changed)

    def _share_token_caches(self) -> None:
        """Sends the tokens to machines that lack them, before any rank reads one. A collective."""
        for _, cache in self.job.data.sources:
            copy_to_other_machines(cache, self.runtime)

    def _load_engine(self, steps_done: int) -> Engine:
        """Returns an engine with the base weights. A collective."""
        config, job, runtime = self.config, self.job, self.runtime
        worth = Compilation()
        if not self.source.longest_sample:  # or the forecast is not of the steps that will run
            worth = runtime.from_rank0(
                lambda: worth_compiling(config, job.workload, steps_done, runtime)
            )
        rules = None
        if job.data.has_images:
            rules = runtime.from_rank0(lambda: self.preflight.vision.vision.rules)
        engine = start_engine(config, job.plan, runtime, job.workload.keeps_trunks, worth, rules)
        if job.data.has_images:  # first, so that a frozen tower is gone when the model loads
            started = time.perf_counter()
            engine.images.open_files = lambda: self.preflight.vision
            follows_data = isinstance(self.source, DataSteps | RolloutSteps)
            images = job.images_in_use() if follows_data else job.data.image_ids()
            engine.images.prepare(images, keeps_tower=False)
            self._start_up_seconds["tower_seconds"] = time.perf_counter() - started
        weights = self.opener.weights_to_load() if self.files else None
        load_base(engine, weights, self.config.seed)
        return engine

    def _load_init_from(self, engine: Engine) -> None:
        if self.config.init_from:
            load_trained(engine, self.opener.starting_tensors)
            self.opener.starting_tensors = None  # frees the source checkpoint for pruning

    def _start_objective(self, engine: Engine, start: Start | None) -> dict[str, float]:
        """Runs the objective's start-up, and returns its timings. Tracing has no `start`."""
        job = self.job
        resume = start.resume if start else None

        def load_starting_point() -> None:
            if resume:  # a new run has loaded it already
                self.runtime.from_rank0(self.opener.reopen_init_from)
                self._load_init_from(engine)

        context = RunContext(
            engine=engine,
            data=job.data,
            scheduler=job.workload.scheduler,
            evaluation_scheduler=job.workload.evaluation_scheduler,
            layouts=job.plan.layouts,
            most_keys=job.plan.most_keys,
            steps_done=resume.progress.step if resume else 0,
            folder=self.files.folder if start and self.files else None,
            load_starting_point=load_starting_point,
        )
        return self.objective.start(context)

    def _train_steps(
        self, engine: Engine, start: Start, writer: CheckpointWriter | None, stop: StopRequest
    ) -> Ending:
        """Starts the objective, restores any checkpoint, warms up, and runs the training loop."""
        config, job, files, runtime = self.config, self.job, self.files, self.runtime
        start_up_seconds = self._start_up_seconds | self._start_objective(engine, start)
        stepper = Stepper(config, engine, self.objective, job.steps)
        frozen = self.opener.frozen
        checkpointer = Checkpointer(
            config, engine, stepper.optimizer, writer, job.adapter_info, start.run_id, frozen
        )
        progress = Progress(step=0, eval_loss=None, evaluation_owed=True)
        if start.resume:
            log.info(f"Resuming from {start.resume.path}")
            checkpointer.restore(start.resume)
            progress = start.resume.progress
        runtime.end_graph()
        held_out = files.held_out if files else None
        evaluator = self.source.evaluator(job, engine, self.objective, held_out)
        infers = self.objective.infers(config)
        expert_ranks = max(layout.expert for layout in job.plan.layouts)
        compile_graphs = partial(warm_up, engine, self.objective, infers, expert_ranks)
        with compiling(runtime, "the step") if engine.settings.compiles else nullcontext():
            recomputing_until_it_fits(config, engine, compile_graphs)

        with stop, ExitStack() as stack:
            monitor = None
            if files:
                prompts = list(zip(job.prompt_texts, job.prompts, strict=True))
                monitor = Monitor(
                    config, runtime, files.codec, files.folder, job.steps, progress, prompts
                )
                stack.enter_context(closing(monitor))
            loop = Loop(
                config,
                job,
                self.source,
                stepper,
                evaluator,
                checkpointer,
                monitor,
                start.evaluations,
                start_up_seconds,
                progress,
            )
            try:
                ending = loop.run(stop)
            except Exception:
                if writer:
                    writer.close()
                raise
            if monitor:
                monitor.outcome = "stopped" if ending.stopped_by else "finished"
            return ending

    def trace_graphs(self) -> None:
        """Traces every graph for ahead-of-time compilation. The dummy values are discarded."""
        self._share_token_caches()
        engine = self._load_engine(steps_done=0)
        self._start_objective(engine, start=None)
        stepper = Stepper(self.config, engine, self.objective, self.job.steps)
        self.runtime.end_graph()
        evaluator = self.source.evaluator(self.job, engine, self.objective, held_out=None)
        evaluator.scores(step=0)
        evaluator.answers(step=0)
        for step in self.source.steps(self.job, engine, self.objective, done=0):
            stepper.train(step)
        self.runtime.barrier()


def _conclude(config: Config, folder: RunFolder, start: Start, ending: Ending, steps: int) -> None:
    """Logs how the run ended, records it if it is finished, and writes the report."""
    run_dir = folder.current()
    if ending.stopped_by:
        name = signal.Signals(ending.stopped_by).name
        hint = "Run the same command to resume"
        if config.no_ckpt:
            hint = "Nothing is saved, since no_ckpt is set"
        elif run_dir != Path(config.run_dir):
            hint += f", with --run_dir {run_dir}"
        log.info(f"Stopped by {name} after step {ending.step}. {hint}.")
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
        if isinstance(error, Diverged | RolloutFailed):
            runtime.barrier()  # the first rank to end would cut off the trackers and the mirror
        raise


def start_engine(
    config: Config,
    plan: Plan,
    runtime: Runtime,
    keeps_trunks: bool = False,
    worth: Compilation = Compilation(),  # noqa: B008 (it is frozen)
    images: ImageRules | None = None,
) -> Engine:
    """Chooses the attention kernel and compilation, and returns an engine with empty parameters."""
    blueprint = plan.blueprint
    attention: type[ForestAttention] = DenseAttention
    if not plan.static_shapes:
        attention = choose_attention(
            runtime,
            blueprint.backbone,
            blueprint.dtype,
            plan.most_keys,
            keeps_trunks,
            worth.attention,
            images,
        )
    choose_softmax(runtime, blueprint.backbone, blueprint.dtype)
    settings = Settings(
        layout=plan.layout,
        attention=attention,
        max_tokens=plan.tokens,
        microbatches=plan.microbatches,
        recomputed_blocks=plan.recomputed_blocks,
        offload=plan.offload,
        keep_gathered=plan.keep_gathered,
        reshards_adapters=plan.reshards_adapters,
        static_shapes=plan.static_shapes,
        graph_per_microbatch=bool(config.records_per_step)
        and runtime.backend.static_shapes
        and plan.layout.pipeline == 1,
        keeps_trunks=keeps_trunks,
        compile=worth.blocks and _wants_compiling(config, plan, attention),
        images=images,
        aux_loss_coef=coefficient_of(config, blueprint.backbone),
    )
    if settings.compile:
        drop_wrong_kernels(blueprint, runtime)  # or the compiler would be blamed for their faults
        settings = replace(settings, compile=compiles_correctly(runtime, blueprint, settings))
    return build_engine(blueprint, runtime, settings)


def _wants_compiling(config: Config, plan: Plan, attention: type[ForestAttention]) -> bool:
    if not can_compile_blocks(plan):
        if config.compile is True:  # a model that takes no padding was refused already
            log.warning("This GPU can't compile blocks that hold bfloat16. Not compiling.")
        return False
    if config.compile != "auto":
        return config.compile
    fell_back = attention is TiledAttention  # a graph break in every compiled block
    return plan.backend.compiles and not fell_back


def warm_up(engine: Engine, objective: Objective, evaluates: bool, expert_ranks: int = 1) -> None:
    """Compiles the graphs on micro-batches of padding, and changes no weight. A collective.

    One graph should serve both lengths. A part that it doesn't serve is recompiled with dynamic
    shapes when it meets the second. `expert_ranks` are the most of any model that runs.
    """
    settings = engine.settings
    if not settings.has_compiled_kernels:
        return
    lengths = {engine.warm_up_length(settings.max_tokens, expert_ranks), engine.padded_length(1)}
    shortest = min(lengths)
    batches = [forest([]).padded(length) for length in sorted(lengths, reverse=True)]
    count = settings.microbatches if engine.layout.pipeline > 1 else 1
    scale = engine.runtime.device.upload(torch.ones(1))[0]
    for batch in batches:
        schedule = BatchSchedule([batch] * count)
        if settings.keeps_trunks and len(batch) == shortest:
            chain = np.zeros(shortest + 2, dtype=np.int64)
            branch = forest([Sample(chain, chain == 0)]).without_trunk(1)
            schedule = BatchSchedule(
                [*schedule.batches, branch], {0: Trunk(tokens=1, last_branch=1)}
            )
        engine.train(schedule, objective, scale, objective.extra_pass(schedule))
        engine.clear_gradients()
        if evaluates:
            engine.evaluate(schedule, objective, objective.extra_pass(schedule))
            engine.release()
