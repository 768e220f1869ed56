"""Trains each config in a JSON file, on every rank of one launch, and records what the tests compare."""

import json
import os
import shutil
import signal
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

from safetensors.torch import save_file
from torch.utils._python_dispatch import _disable_current_modes

from finetune.backends.detection import start_runtime
from finetune.backends.peers import Peers
from finetune.config.parsing import config_from
from finetune.errors import start_logging
from finetune.parallel import optimizer as optim
from finetune.parallel.engine import local
from finetune.training.loop import Loop
from finetune.training.trainer import train
from tests.support.launch import Operators


def padded_on_the_host(engine, *args):
    with _disable_current_modes():  # only what follows would run on the device
        return type(engine).inputs(engine, *args)


def run_case(config, runtime):
    """Extra keys: `stop_after` a step, `copy_of` a run to resume, `quiet` to record no gradients, `watch_shapes`,
    and Adam's `epsilon`."""
    config = dict(config)
    epsilon = config.pop("epsilon", optim.EPSILON)
    stop_after, source, quiet, watch = (
        config.pop(key, None) for key in ("stop_after", "copy_of", "quiet", "watch_shapes")
    )
    runtime.fused_optimizer = type(runtime).fused_optimizer and not watch
    grads, facts, train_step = {}, {"compiles": []}, Loop._train
    if source and runtime.rank == 0:
        shutil.copytree(source, config["run_dir"])

    def observed(loop, step):
        engine, update = loop.engine, loop.optimizer.step
        engine.inputs = partial(padded_on_the_host, engine)

        def record_then_update(*args):
            runtime.end_graph()
            for name in engine.blueprint.trainable:
                whole = engine.whole(
                    name, engine.trainable[name].grad if name in engine.trainable else None
                )
                grads[f"{step.number}/{name}"] = whole if whole is None else whole.contiguous()
            update(*args)

        recording = mock.patch.object(
            loop.optimizer, "step", update if quiet else record_then_update
        )
        with recording, Operators() if watch else nullcontext() as operators:
            train_step(loop, step)
        facts.setdefault("operators", []).append(operators and operators.seen)
        frozen = {
            name: local(p).nbytes for name, p in engine.parameters.items() if not p.requires_grad
        }
        facts.update(frozen=frozen, keep_gathered=engine.settings.keep_gathered)
        if runtime.name == "xla":
            from torch_xla.debug import metrics

            runtime.xm.wait_device_ops()
            facts["compiles"].append(metrics.counter_value("UncachedCompile"))
            facts.setdefault("graphs", []).append(metrics.metric_data("ExecuteTime")[0])
            facts["fallbacks"] = [
                name for name in metrics.counter_names() if name.startswith("aten::")
            ]
        if step.number == stop_after and runtime.rank == runtime.world - 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    with mock.patch.object(Loop, "_train", observed), mock.patch.object(optim, "EPSILON", epsilon):
        assert train(config_from(config), runtime) == (128 + signal.SIGUSR1 if stop_after else 0)
    Path(f"{config['run_dir']}.rank{runtime.rank}").write_text(json.dumps(facts))
    if runtime.rank == 0:
        save_file(grads, f"{config['run_dir']}.grads")


def main():
    configs = json.loads(Path(sys.argv[1]).read_text())
    peers = Peers() if "RANK" in os.environ else None
    start_logging(speak=not peers or peers.rank == 0)
    runtime = start_runtime(configs[0]["device"], peers and peers.store)
    for config in configs:
        run_case(config, runtime)
    if peers:
        peers.close()
    runtime.close()


if __name__ == "__main__":
    main()
