"""Training on images against TRL, from an empty cache, or how preparing them scales."""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from benchmarks.common import python, report, reports, train
from benchmarks.data import peak_memory_of_children
from finetune.backends.detection import start_runtime
from finetune.backends.runtime import GIB
from finetune.config.parsing import config_from
from finetune.data.dataset import Dataset
from finetune.engine.images import Images
from finetune.tokenizer.opening import codec_for
from finetune.weights.opening import open_for, open_vision

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ONE_TILE = {"do_image_splitting": False}
_RECORDS_A_STEP = 8
_EPOCHS = 2
_IMAGES = 8
_FIELDS = ("room", "desk", "floor", "locker")


def write_badges(folder: Path, count: int) -> Path:
    """Draws badges with four numbers, and writes a question about each number."""
    rng = random.Random(0)
    folder.mkdir()
    records = []
    for number in range(count):
        values = {name: rng.randint(1, 9999) for name in _FIELDS}
        image = Image.new("RGB", (384, 256), "white")
        text = "\n".join(f"{name} {value}" for name, value in values.items())
        ImageDraw.Draw(image).text((24, 24), text, "black", ImageFont.load_default(40))
        image.save(folder / f"{number}.png")
        for name, value in values.items():
            asked = [{"type": "image"}, {"type": "text", "text": f"Which {name} is on the badge?"}]
            answer = [{"type": "text", "text": f"It is {name} {value}."}]
            turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
            records.append({"messages": turns, "images": [f"{number}.png"]})
    rng.shuffle(records)
    path = folder / "badges.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def against_trl(model: str, data: Path, batch_sizes: list[int], scratch: Path) -> None:
    rows = train(
        scratch / "run",
        model_id_or_path=model,
        data={"instruct_data": str(data), "eval_fraction": 0},
        processor_kwargs=_ONE_TILE,
        records_per_step=_RECORDS_A_STEP,
        num_epochs=_EPOCHS,
        no_ckpt=True,
    )
    seconds = sum(row["step_seconds"] for row in rows)
    tokens, computed = (sum(row[key] for row in rows) for key in ("tokens", "computed_tokens"))
    print(
        f"shardtune: {seconds:.1f} s, {rows[0]['tower_seconds']:.1f} of them for the tower; "
        f"{rows[-1]['peak_allocated_mem']:.2f} GiB; {computed:,} of {tokens:,} tokens computed",
        flush=True,
    )
    samples = []
    for record in map(json.loads, data.read_text().splitlines()):
        *prompt, answer = record["messages"]
        images = [str(data.parent / name) for name in record["images"]]
        samples.append({"prompt": prompt, "completion": [answer], "images": images})
    for size in batch_sizes:
        job = {"model": model, "samples": samples, "packing": False, "recomputes": False}
        job |= {"batch_size": size, "accumulation": _RECORDS_A_STEP // size, "epochs": _EPOCHS}
        (scratch / "job.json").write_text(json.dumps(job))
        trl = reports(python("benchmarks.peers.trl_images_side", scratch / "job.json"))[-1]
        print(
            f"TRL at batch size {size}: {trl['seconds']:.1f} s, {trl['seconds'] / seconds:.2f} "
            f"times ours; {trl['peak']:.2f} GiB",
            flush=True,
        )


def prepare(model: str, data: Path) -> None:
    """Checks and tokenizes the records, and fills the cache with their images' features."""
    settings = {"model_id_or_path": model, "run_dir": "none", "data": {"data": str(data)}}
    config = config_from(settings | {"processor_kwargs": _ONE_TILE})
    runtime = start_runtime("auto")
    base = open_for(config)
    files = open_vision(base, config.processor_kwargs)
    files.identity()  # the proof and the tower's digest take as long for any number of images
    codec = codec_for(config, base.files)
    started = time.perf_counter()
    ids = Dataset.prepare(config, codec).image_ids()
    checked = time.perf_counter()
    images = Images(runtime, runtime.dtype("auto"), network=None)
    images.open_files = lambda: files
    images.prepare(ids)
    report(checking=checked - started, tower=time.perf_counter() - checked)


def scaling(model: str, count: int, scratch: Path) -> None:
    for size in (count // 10, count):
        data = write_badges(scratch / str(size), size)
        os.environ["SHARDTUNE_CACHE"] = str(data.parent / "cache")
        with peak_memory_of_children() as peak:
            output = python("benchmarks.images", "--model", model, "--data", data, "--prepare")
        (seconds,) = reports(output)
        print(
            f"{size:7,} images: {seconds['checking']:.1f} s to check and tokenize, "
            f"{seconds['tower']:.1f} s for the tower; {peak() / GIB:.2f} GiB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=SMOLVLM)
    add("--data", type=Path, help="messages with images beside them (default: generated)")
    add("--batch-size", type=int, nargs="+", default=[1], choices=(1, 2, 4, 8), help="TRL's")
    add("--scaling", type=int, metavar="IMAGES", help="prepare so many, and a tenth as many")
    add("--prepare", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.prepare:
        prepare(args.model, args.data)
        return
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["SHARDTUNE_CACHE"] = str(scratch / "cache")
        if args.scaling:
            scaling(args.model, args.scaling, scratch)
        else:
            data = args.data or write_badges(scratch / "badges", _IMAGES)
            against_trl(args.model, data, args.batch_size, scratch)


if __name__ == "__main__":
    main()
