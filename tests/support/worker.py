"""Trains each config in a JSON file, all in one launch, and records what the tests compare."""

import faulthandler
import json
import os
import shutil
import signal
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

from safetensors.torch import save_file
from torch.utils._python_dispatch import _disable_current_modes

from finetune.backends.detection import start_runtime
from finetune.backends.launch import on_every_rank
from finetune.backends.runtime import FullSpeed
from finetune.config.parsing import config_from
from finetune.engine import optimizer
from finetune.errors import start_logging
from finetune.parallel.mesh import local
from finetune.planning.plan import Plan
from finetune.training.loop import Stepper
from finetune.training.stopping import StopOnSignal
from finetune.training.trainer import train, warm_up
from tests.support import toys
from tests.support.launch import Operators
from tests.support.watching import LiveStorages, arriving_rows


def padded_on_the_host(engine, *args):
    with _disable_current_modes():  # only what follows would run on the device
        return type(engine).inputs(engine, *args)


def each_padded_on_the_host(engine, *args, **options):
    with _disable_current_modes():
        return list(type(engine).microbatch_inputs(engine, *args, **options))


def run_case(config, runtime):
    """A case is a config with any of these keys beside its own:

    stop_after: a step. copy_of: a run to resume. quiet: record no gradients.
    watch_shapes: record every operator. epsilon: Adam's. toys: names from toys.PARTS to train with.
    pass_size: the tokens at which a pass runs at full speed. free_bytes: for the sampler.
    watch_tower: record each image that a vision tower takes, with the step, or 0 before the first.
    watch_memory: record the experts' live bytes, and how many blocks' adapters are gathered.
    """
    config = dict(config)
    epsilon = config.pop("epsilon", optimizer.EPSILON)
    stop_after = config.pop("stop_after", None)
    source = config.pop("copy_of", None)
    quiet = config.pop("quiet", False)
    watch = config.pop("watch_shapes", False)
    storages = LiveStorages() if config.pop("watch_memory", False) else None
    parts = {key: part for name in config.pop("toys", []) for key, part in toys.PARTS[name].items()}
    runtime.backend = type(runtime).backend
    if size := config.pop("pass_size", None):
        runtime.backend = replace(runtime.backend, full_speed=FullSpeed(size, 0))
    memory = nullcontext()
    if free := config.pop("free_bytes", None):
        memory = mock.patch.object(Plan, "free_between_steps", lambda *_: free)
    if watch:
        runtime.backend = replace(runtime.backend, fused_optimizer=False)
    if source and runtime.rank == 0:
        shutil.copytree(source, config["run_dir"])
    grads = {}
    facts = {"compiles": []}
    train_step = Stepper.train
    steps = [0]
    tower = nullcontext()
    if config.pop("watch_tower", False):
        from tests.support.image_runs import watching_towers

        facts["tower"] = []
        tower = watching_towers(lambda image: facts["tower"].append((steps[-1], image)))

    def observed(stepper, step):
        steps.append(step.number)
        engine = stepper.engine
        update = stepper.optimizer.step
        if watch:
            engine.inputs = partial(padded_on_the_host, engine)
            engine.microbatch_inputs = partial(each_padded_on_the_host, engine)

        def record_then_update(*args):
            runtime.end_graph()
            own = {name: parameter.grad for name, parameter in engine.trainable.items()}
            for name, whole in engine.full_state_dict(own):
                grads[f"{step.number}/{name}"] = whole.contiguous()
            update(*args)

        recording = mock.patch.object(
            stepper.optimizer, "step", update if quiet else record_then_update
        )
        with (
            recording,
            storages.watching(stepper.optimizer) if storages else nullcontext(),
            arriving_rows() as rows,
            Operators() if watch else nullcontext() as operators,
        ):
            pending = train_step(stepper, step)
        if storages:
            facts.update(expert_bytes=storages.expert_bytes, gathered=storages.gathered_adapters)
        facts.setdefault("arriving_rows", []).extend(rows)
        facts.setdefault("with_data", []).append(sum(map(bool, step.schedule.local_samples)))
        facts.setdefault("operators", []).append(operators and operators.seen)
        facts.setdefault("passes", []).append(len(step.schedule.batches))
        facts.setdefault("trunks", []).append(len(step.schedule.trunks))
        frozen = {n: local(p).nbytes for n, p in engine.parameters.items() if not p.requires_grad}
        facts.update(frozen=frozen, keep_gathered=engine.settings.keep_gathered)
        if runtime.backend.name == "xla":
            from torch_xla.debug import metrics

            runtime.xm.wait_device_ops()
            facts["compiles"].append(metrics.counter_value("UncachedCompile"))
            facts.setdefault("graphs", []).append(metrics.metric_data("ExecuteTime")[0])
            facts["fallbacks"] = [n for n in metrics.counter_names() if n.startswith("aten::")]
        if step.number == stop_after and runtime.rank == runtime.world - 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return pending

    def observed_warm_up(*args):
        with arriving_rows() as facts["warm_up_rows"]:
            warm_up(*args)

    with (
        mock.patch("finetune.training.trainer.warm_up", observed_warm_up),
        mock.patch.object(Stepper, "train", observed),
        mock.patch.object(optimizer, "EPSILON", epsilon),
        memory,
        tower,
    ):
        result = train(config_from(config), runtime, stop=StopOnSignal(), **parts)
    assert result.stopped_by == (signal.SIGUSR1 if stop_after else 0)
    Path(f"{config['run_dir']}.rank{runtime.rank}").write_text(json.dumps(facts))
    if runtime.rank == 0:
        save_file(grads, f"{config['run_dir']}.grads")


def run_all(store):
    configs = json.loads(Path(sys.argv[1]).read_text())
    runtime = start_runtime(configs[0]["device"], store)
    for config in configs:
        run_case(config, runtime)
    runtime.close()
    return 0


if __name__ == "__main__":
    start_logging()
    with open(f"{sys.argv[1]}.stacks{os.environ.get('RANK', 0)}", "w") as stacks:
        if sys.argv[2:]:  # the time at which the launch is taken to hang
            seconds = max(float(sys.argv[2]) - time.time(), 1)
            faulthandler.dump_traceback_later(seconds, file=stacks)
            signal.alarm(round(seconds) + 2)  # which ends it, once every rank has written
        on_every_rank(run_all)
