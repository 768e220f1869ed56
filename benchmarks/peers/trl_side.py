"""One epoch with TRL and PEFT."""

import tempfile
from typing import Any

import peft
import transformers
import trl

from benchmarks.peers.job import Job, stopwatch


def train(
    job: Job,
    trainer: Any,
    config: Any,
    targets: str = "all-linear",
    processor: Any = None,
    **settings: Any,
) -> None:
    """`trainer` and `config` are two of TRL's classes."""
    is_gpt_oss = transformers.AutoConfig.from_pretrained(job.model).model_type == "gpt_oss"
    lora = peft.LoraConfig(
        r=16,
        lora_alpha=32,
        target_modules=targets,
        target_parameters=["experts.gate_up_proj", "experts.down_proj"] if is_gpt_oss else None,
    )
    with tempfile.TemporaryDirectory() as scratch:
        arguments = config(
            scratch,
            max_length=2048,
            gradient_checkpointing=job.recomputes,
            model_init_kwargs={"dtype": job.dtype},
            **job.training_arguments(),
            **settings,
        )
        trainer(
            job.model,
            args=arguments,
            train_dataset=job.dataset(),
            peft_config=lora,
            processing_class=processor,
            callbacks=[stopwatch()],
        ).train()


def main() -> None:
    job = Job.from_arguments()
    train(job, trl.SFTTrainer, trl.SFTConfig, packing=job.packing)


if __name__ == "__main__":
    main()
