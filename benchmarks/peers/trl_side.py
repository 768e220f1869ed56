"""One epoch with TRL and PEFT."""

import tempfile

import peft
import trl

from benchmarks.peers.job import PROJECTIONS, Job, stopwatch


def main() -> None:
    job = Job.from_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        config = trl.SFTConfig(
            scratch,
            max_length=2048,
            packing=job.packing,
            gradient_checkpointing=job.recomputes,
            model_init_kwargs={"dtype": job.dtype},
            **job.training_arguments(),
        )
        trl.SFTTrainer(
            job.model,
            config,
            train_dataset=job.dataset(),
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules=PROJECTIONS),
            callbacks=[stopwatch()],
        ).train()


if __name__ == "__main__":
    main()
