"""The other side of benchmarks.speed: one epoch with TRL and PEFT.

Arguments: model, data, JSON settings.
"""

import json
import sys
import tempfile
import time
from typing import Any

import datasets
import peft
import torch
import trl

from benchmarks.common import report
from finetune.backends.backend import GIB
from finetune.backends.cpu import CPU
from finetune.backends.detection import RUNTIMES, detect
from model.native.projections import HF_PROJECTIONS


def _read_rows(path: str) -> list[dict[str, Any]]:
    rows = []
    with open(path, encoding="utf-8") as lines:
        for line in lines:
            row = json.loads(line)
            if "messages" in row:
                # As prompt and completion, TRL trains on the answers alone, as we do.
                row = {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}
            rows.append(row)
    return rows


def main(model: str, data: str, settings: str) -> None:
    # Our runtime is never started, since that would change the allocator's settings.
    runtime_class = RUNTIMES[detect("auto")]
    backend = runtime_class.backend
    with tempfile.TemporaryDirectory() as scratch:
        config = trl.SFTConfig(
            scratch,
            num_train_epochs=1,
            max_length=2048,
            learning_rate=1e-4,
            optim="adamw_torch_fused",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=backend is CPU,
            bf16=backend.auto_dtype == torch.bfloat16,
            model_init_kwargs={"dtype": backend.auto_dtype},
            **json.loads(settings),
        )
        trainer = trl.SFTTrainer(
            model,
            config,
            train_dataset=datasets.Dataset.from_list(_read_rows(data)),
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules=list(HF_PROJECTIONS)),
        )
        start = time.perf_counter()
        loss = trainer.train().training_loss
        seconds = time.perf_counter() - start
    _, peak = runtime_class.memory(None)  # type: ignore[arg-type]
    report(seconds=seconds, loss=loss, peak=peak / GIB)


if __name__ == "__main__":
    main(*sys.argv[1:])
