"""One epoch of DPO with TRL and PEFT. The job's samples are its pairs, as records."""

import tempfile

import peft
import trl

from benchmarks.peers.job import PROJECTIONS, Job, stopwatch


def main() -> None:
    job = Job.from_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        config = trl.DPOConfig(
            scratch,
            max_length=2048,
            gradient_checkpointing=job.recomputes,
            model_init_kwargs={"dtype": job.dtype},
            **job.training_arguments(),
        )
        trl.DPOTrainer(
            job.model,
            args=config,
            train_dataset=job.dataset(),
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules=PROJECTIONS),
            callbacks=[stopwatch()],
        ).train()


if __name__ == "__main__":
    main()
