"""One epoch with LLaMA-Factory, in the environment that `make bench` makes for it."""

import sys
import tempfile
from types import ModuleType

import datasets
import torch

from benchmarks.peers.job import PROJECTIONS, Job, stopwatch


def _saved_in(dtype: torch.dtype, model: str, folder: str) -> str:
    """It computes in the dtype of the files, and most processors only emulate bfloat16."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_pretrained(model, dtype=dtype).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def main() -> None:
    job = Job.from_arguments()
    watch = stopwatch()
    # It imports torchaudio, which text doesn't need, and which would bring another torch.
    sys.modules.setdefault("torchaudio", ModuleType("torchaudio"))
    from llamafactory.train.tuner import run_exp

    with tempfile.TemporaryDirectory() as scratch:
        rows = job.dataset().map(lambda row: {"attention_mask": [1] * len(row["input_ids"])})
        datasets.DatasetDict(train=rows).save_to_disk(f"{scratch}/tokens")
        arguments = {
            "model_name_or_path": _saved_in(job.dtype, job.model, f"{scratch}/model"),
            "stage": "sft",
            "do_train": True,
            "finetuning_type": "lora",
            "lora_rank": 16,
            "lora_alpha": 32,
            "lora_target": ",".join(PROJECTIONS),
            "template": "empty",
            "dataset": "unused",
            "tokenized_path": f"{scratch}/tokens",
            "output_dir": f"{scratch}/run",
            "disable_gradient_checkpointing": not job.recomputes,
        }
        run_exp(arguments | job.training_arguments(), [watch])


if __name__ == "__main__":
    main()
