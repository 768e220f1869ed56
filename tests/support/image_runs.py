"""Configs that train on the records of vision.py, and their comparison with stock transformers."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from torch import nn

from finetune.checkpoint.format import checkpoint_path
from finetune.checkpoint.locating import open_model
from finetune.config.parsing import config_from
from finetune.export.export import export
from model.hf import tower
from tests.support import against_peft, vision

IMAGES = 3  # in the records


def records_file(zoo):
    """Returns the file of records that tests share. One that edits an image writes its own."""
    folder = zoo.root / "image-runs"
    if not folder.exists():
        folder.mkdir()
        vision.write_records(folder)
    return folder / "records.jsonl"


def records_in(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def image_config(zoo, run_dir, kind="idefics3", data=None, model=None, **changes):
    """Returns a config of two steps, each of which has every record."""
    data = data or records_file(zoo)
    settings = dict(
        data={"instruct_data": str(data), "eval_fraction": 0},
        records_per_step=len(records_in(data)),
        num_epochs=2,
        seq_len=512,
        dtype="float32",
        no_eval=True,
        checkpoint=False,
        ckpt_freq=1,
        max_norm=float("inf"),
        optim=dict(against_peft.RUN_SETTINGS["optim"]),
    )
    return zoo.config(run_dir, model or vision.saved(zoo, kind), **settings | changes)


def stock_loss_of(config):
    """Returns a function that gives a stock model's loss on the config's records."""
    data = Path(config["data"]["instruct_data"])
    processor = vision.stock_processor(Path(config["model_id_or_path"]))

    def loss_of(model):
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                module.padding_idx = None  # which is also the first token here, and so trains
        return vision.stock_loss(model, processor, records_in(data), data.parent)

    return loss_of


def assert_as_in_peft(config, loss_of=None):
    """Compares the second step's loss and every gradient, and the loss of both exports."""
    keys = {key: config[key] for key in ("model_id_or_path", "run_dir", "data")}
    errors = against_peft.compare(config_from(keys), 1, loss_of or stock_loss_of(config))
    assert errors.adapter_effect > 1e-3, errors
    assert errors.loss < 2e-5 and errors.merged_loss < 2e-5 and errors.gradient < 1e-3, errors


def merged_after_step_1(config):
    run_dir = Path(config["run_dir"])
    base, trained = open_model(None, checkpoint_path(run_dir, 1))
    export(base, trained, "hf", run_dir / "merged")
    return against_peft.load_stock(run_dir / "merged")


@contextmanager
def watching_towers(notice):
    """Calls `notice` with the sum of an image's pixels whenever it goes through a tower."""
    run = tower.features_of

    def watched(model, inputs, *args):
        notice(inputs["pixel_values"].sum().item())
        return run(model, inputs, *args)

    with mock.patch.object(tower, "features_of", watched):
        yield
