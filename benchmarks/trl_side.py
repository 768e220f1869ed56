"""The other side of benchmarks.speed: one epoch with TRL and PEFT. Arguments: model, data, JSON settings."""

import json
import sys
import tempfile
import time

import datasets
import peft
import torch
import trl

from benchmarks.common import GIB, report
from finetune.backends.detection import RUNTIMES, detect
from model.native.projections import HF_PROJECTIONS


def main(model: str, data: str, settings: str) -> None:
    device = detect("auto")
    with open(data, encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    # As prompt and completion, TRL trains on the answers alone, as we do.
    rows = [
        {"prompt": r["messages"][:-1], "completion": r["messages"][-1:]} if "messages" in r else r
        for r in rows
    ]
    with tempfile.TemporaryDirectory() as scratch:
        fixed = {
            "num_train_epochs": 1,
            "max_length": 2048,
            "learning_rate": 1e-4,
            "optim": "adamw_torch_fused",
        }
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        precision = {"dtype": torch.float32 if device == "cpu" else torch.bfloat16}
        options = {
            "use_cpu": device == "cpu",
            "bf16": device != "cpu",
            "model_init_kwargs": precision,
        }
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(scratch, **fixed, **quiet, **options, **json.loads(settings)),
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules=list(HF_PROJECTIONS)),
        )
        start = time.perf_counter()
        loss = trainer.train().training_loss
        seconds = time.perf_counter() - start
    # Read without starting our runtime, which would change the allocator's settings.
    report(seconds=seconds, loss=loss, peak=RUNTIMES[device].memory(None)[1] / GIB)  # type: ignore[arg-type]


if __name__ == "__main__":
    main(*sys.argv[1:])
