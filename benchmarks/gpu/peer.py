"""The same steps in transformers with PEFT: SDPA, fused AdamW, and no recomputing if that fits."""

import gc
import json
import sys
import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.common import report
from benchmarks.gpu.report import Figures
from benchmarks.gpu.speed import WARM_UP_STEPS, timed
from finetune.backends.detection import start_runtime
from finetune.backends.runtime import GIB, Runtime


def _measure(
    runtime: Runtime, shape: dict[str, Any], seq_len: int, steps: int, mode: str, recomputes: bool
) -> Figures:
    start = time.perf_counter()
    place = runtime.device.torch_device
    dtype = runtime.dtype("auto")
    with place:
        stock = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**shape), dtype=dtype, attn_implementation="sdpa"
        )
    if recomputes:
        stock.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(stock, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    model.train()
    blocks = stock.model.layers
    if mode == "compiled":
        for block in blocks:
            block.compile()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)

    def step() -> Tensor:
        ids = torch.randint(shape["vocab_size"], (1, seq_len), device=place)
        with torch.autocast(place.type, dtype, enabled=dtype != torch.float32):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    timed(step, WARM_UP_STEPS)
    start_up = time.perf_counter() - start
    seconds, _ = timed(step, steps)
    _, peak_bytes = runtime.memory()
    return {
        "rate": steps * seq_len / seconds,
        "peak": peak_bytes / GIB,
        "recomputed": len(blocks) if recomputes else 0,
        "start_up": start_up,
    }


def main(device: str, model: str, seq_len: str, steps: str, mode: str) -> None:
    runtime = start_runtime(device)
    for recomputes in (False, True):
        try:
            shape = json.loads(model)
            report(**_measure(runtime, shape, int(seq_len), int(steps), mode, recomputes))
            return
        except torch.OutOfMemoryError:
            pass  # its traceback holds the model until the handler ends
        gc.collect()
        runtime.free_cache()
        torch.cuda.reset_peak_memory_stats()
    report(skipped="It ran out of memory.")


if __name__ == "__main__":
    main(*sys.argv[1:])
