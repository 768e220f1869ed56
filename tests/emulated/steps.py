"""One training step through a GPU's kernels, against the plain path in float32.

As a module, it runs the layouts that it is given on torchrun's ranks.
"""

import json
import sys
from dataclasses import replace

import torch

from benchmarks.gpu.fallbacks import graph_breaks
from finetune.backends.launch import on_every_rank
from finetune.engine.loading import build_engine
from finetune.parallel.layout import Layout
from finetune.parallel.settings import Settings
from model.blueprint import Blueprint
from model.kernels.grouped_matmul import use_gpu_kernels
from model.layers.rope import Rope
from model.lora import LoraArgs
from model.native.args import ExpertArgs, ModelArgs
from model.native.backbone import NativeBackbone
from tests.emulated.gpus import EmulatedRuntime
from tests.support.steps import fill, packed, plain_step, step, worst_error

LLAMA = ModelArgs(64, 2, 16, 128, 4, 2, 1e-5, 50, Rope(1e4))
MODELS = {
    "llama": LLAMA,
    "gemma": replace(
        LLAMA,
        block="sandwich",
        qk_norm=True,
        attention_softcap=2.0,
        windows=(40,),
        activation="gelu_tanh",
    ),
    # Every expert is chosen, so that rounding can't change the routing.
    "experts": replace(LLAMA, experts=ExpertArgs(2, 2, 64)),
}
LORA = LoraArgs(4, 1.5)


def engine_on(runtime, blueprint, layout=None, **settings):
    settings = {"max_tokens": 256, "compile": True, **settings}
    attention = runtime.backend.attention
    use_gpu_kernels(runtime.device)
    engine = build_engine(blueprint, runtime, Settings(layout or Layout(), attention, **settings))
    fill(engine)
    return engine


def on_ranks(store):
    from tests.emulated.inductor import Emulation
    from tests.emulated.kernels import journal

    emulation = Emulation()
    runtime = EmulatedRuntime("H100", store)
    results = {}
    for case in sys.argv[1:]:
        axis, model, dtype, quantization = case.split(":")
        emulation.use("H100")
        backbone = NativeBackbone(MODELS[model])
        blueprint = Blueprint(backbone, getattr(torch, dtype), LORA, quantize=quantization or None)
        layout = Layout(runtime.world, **({} if axis == "shard" else {axis: runtime.world}))
        seeds = (0, 1) if axis in ("shard", "pipeline", "expert") else (0,)
        own_seeds = seeds[runtime.rank % layout.data :: layout.data]
        engine = engine_on(
            runtime, blueprint, layout, microbatches=len(own_seeds), recomputed_blocks=2
        )
        got = step(engine, packed(own_seeds))
        if runtime.rank == 0:
            error = worst_error(got, plain_step(blueprint, seeds))
            results[case] = [error, graph_breaks(), len(journal.launches)]
    if runtime.rank == 0:
        print(json.dumps(results))
    runtime.close()
    return 0


if __name__ == "__main__":
    on_every_rank(on_ranks)
