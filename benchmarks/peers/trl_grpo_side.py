"""One epoch of GRPO with TRL and PEFT. It imports them late, since our side takes its reward."""

import json
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any


def last_number(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    found = [re.findall(r"\d+", turns[0]["content"])[-1:] for turns in completions]
    return [float(numbers == [wanted]) for numbers, wanted in zip(found, answer, strict=True)]


def main() -> None:
    import datasets
    import peft
    import torch
    import trl
    from transformers import TrainerCallback

    job = json.loads(Path(sys.argv[1]).read_text())
    has_gpu = torch.cuda.is_available()
    seconds = []

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.start)

    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": torch.bfloat16 if has_gpu else torch.float32},
            use_cpu=not has_gpu,
            bf16=has_gpu,
            gradient_checkpointing=False,
            num_train_epochs=1,
            per_device_train_batch_size=job["batch_size"],
            gradient_accumulation_steps=job["prompts"] * job["group_size"] // job["batch_size"],
            num_generations=job["group_size"],
            max_completion_length=job["max_tokens"],
            learning_rate=job["rate"],
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        trl.GRPOTrainer(
            job["model"],
            last_number,
            config,
            datasets.Dataset.from_list(job["records"]),
            peft_config=lora,
            callbacks=[Stopwatch()],
        ).train()
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
    if has_gpu:
        peak = torch.cuda.max_memory_allocated() / 2**30
    print("figures:", json.dumps({"seconds": median(seconds), "peak": peak}))


if __name__ == "__main__":
    main()
