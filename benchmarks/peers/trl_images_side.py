"""Training on images with TRL and PEFT, with one tile an image and a frozen tower."""

import transformers
import trl
from PIL import Image

from benchmarks.peers.job import PROJECTIONS, Job
from benchmarks.peers.trl_side import train


def main() -> None:
    job = Job.from_arguments()
    for sample in job.samples:
        sample["images"] = [Image.open(path) for path in sample["images"]]
    processor = transformers.AutoProcessor.from_pretrained(job.model, do_image_splitting=False)
    targets = rf".*(text|language)_model\..*\.({'|'.join(PROJECTIONS)})"
    train(job, trl.SFTTrainer, trl.SFTConfig, targets, processor)


if __name__ == "__main__":
    main()
