"""What a peer is asked and answers. It imports nothing of ours, since a peer may lack that."""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import torch

IGNORED = -100
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@dataclass(frozen=True)
class Job:
    model: str
    samples: list[dict[str, Any]]  # input_ids and labels, or preference pairs
    batch_size: int
    accumulation: int
    packing: bool
    recomputes: bool
    epochs: int = 1

    @staticmethod
    def from_arguments() -> "Job":
        return Job(**json.loads(Path(sys.argv[1]).read_text()))

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if torch.cuda.is_available() else torch.float32

    def dataset(self) -> Any:
        return datasets.Dataset.from_list(self.samples)

    def training_arguments(self) -> dict[str, Any]:
        return {
            "num_train_epochs": self.epochs,
            "learning_rate": 1e-4,
            "optim": "adamw_torch_fused",
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            "use_cpu": not torch.cuda.is_available(),
            "bf16": self.dtype == torch.bfloat16,
            "per_device_train_batch_size": self.batch_size,
            "gradient_accumulation_steps": self.accumulation,
        }


def stopwatch() -> Any:
    """A trainer's callback, which reports the training loop's time and the process's peak."""
    from transformers import TrainerCallback

    class Stopwatch(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_train_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            seconds = time.perf_counter() - self.start
            peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
            if torch.cuda.is_available():
                peak = torch.cuda.max_memory_allocated() / 2**30
            loss = state.log_history[-1]["train_loss"]
            print("figures:", json.dumps({"seconds": seconds, "loss": loss, "peak": peak}))

    return Stopwatch()
