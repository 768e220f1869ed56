"""One epoch of DPO with TRL and PEFT. The job's samples are its pairs, as records."""

import trl

from benchmarks.peers.job import Job
from benchmarks.peers.trl_side import train


def main() -> None:
    train(Job.from_arguments(), trl.DPOTrainer, trl.DPOConfig)


if __name__ == "__main__":
    main()
