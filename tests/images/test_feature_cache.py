"""Images are told apart by their pixels, and a frozen tower sees each one once."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune.errors import DifferentRun, UserError
from finetune.io import cache_folder
from finetune.training import trainer
from finetune.training.loop import Stepper
from model.hf.tower import HfTower
from tests.support import vision
from tests.support.against_peft import load_stock
from tests.support.image_runs import IMAGES, image_config, stock_loss_of, watching_towers
from tests.support.launch import (
    ROOT,
    assert_identical,
    assert_same_tensors,
    config_file,
    execute,
    facts,
    free_port,
    metric,
    run,
    run_cases,
    train_command,
    weights,
)

slow = pytest.mark.slow


def cache_in(folder):
    """Makes a cache that has no data, and shares the kernels and the proofs."""
    folder.mkdir()
    for name in ("kernels", "proofs"):
        (folder / name).symlink_to(Path(os.environ["SHARDTUNE_TEST_CACHE"], name))
    return str(folder)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTUNE_CACHE", cache_in(tmp_path / "cache"))


@pytest.fixture
def data(tmp_path):
    return vision.write_records(tmp_path)[0]


def entries(cache=None):
    return sorted((cache or cache_folder.folder()).glob("features-*"))


def tower_runs(config):
    seen = []
    with watching_towers(seen.append):
        run(config)
    return len(seen)


@torch.no_grad()
def assert_first_loss_is_stock(config):
    want = stock_loss_of(config)(load_stock(config["model_id_or_path"])).item()
    assert metric(config["run_dir"])[0] == pytest.approx(want, abs=1e-5)


def with_another_tower(model, folder):
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    name = next(name for name in tensors if "vision" in name and "fc1.weight" in name)
    tensors[name][0] += 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_two_images_behind_one_text_are_not_shared_and_an_edit_is_noticed(zoo, tmp_path, data):
    same_text = [vision.record("what is it", "a thing", name) for name in ("a.png", "b.png")]
    data.write_text("".join(json.dumps(each) + "\n" for each in same_text))
    config = image_config(zoo, tmp_path / "run", data=data)
    assert tower_runs(config) == 2
    assert_first_loss_is_stock(config)
    assert (
        metric(config["run_dir"], "computed_tokens")[0]
        > 0.8 * metric(tmp_path / "run", "tokens")[0]
    )

    before = (tmp_path / "b.png").stat()
    vision.noise(7).save(tmp_path / "b.png")
    os.utime(tmp_path / "b.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DifferentRun, match=r"training data was(.|\n)*b\.png has changed\n"):
        run(config | {"num_epochs": 3})
    edited = image_config(zoo, tmp_path / "edited", data=data)
    assert tower_runs(edited) == 1
    assert_first_loss_is_stock(edited)
    assert abs(metric(tmp_path / "edited")[0] - metric(tmp_path / "run")[0]) > 1e-3


def test_a_damaged_entry_is_computed_again_and_the_tower_is_freed(zoo, tmp_path, monkeypatch):
    load_base = trainer.load_base
    towers = []

    def counting_towers(*args):
        towers.append(sum(type(each) is HfTower and not is_meta(each) for each in gc.get_objects()))
        load_base(*args)

    def is_meta(tower):
        return next(tower.parameters()).is_meta

    monkeypatch.setattr(trainer, "load_base", counting_towers)
    assert tower_runs(image_config(zoo, tmp_path / "first")) == IMAGES
    cut, flipped, _ = entries()
    cut.write_bytes(cut.read_bytes()[:-9])
    content = bytearray(flipped.read_bytes())
    content[-9] ^= 1
    flipped.write_bytes(content)
    assert tower_runs(image_config(zoo, tmp_path / "second")) == 2
    assert_identical(tmp_path / "second", tmp_path / "first")
    assert towers == [0, 0]


@slow
def test_an_entry_that_goes_during_a_run_is_reported(zoo, tmp_path, monkeypatch):
    train = Stepper.train

    def without_entries(stepper, step):
        for entry in entries():
            entry.unlink()
        return train(stepper, step)

    monkeypatch.setattr(Stepper, "train", without_entries)
    with pytest.raises(UserError, match="was removed or damaged while the command ran"):
        run(image_config(zoo, tmp_path / "run"))


def many_records(folder, count):
    lines = []
    for number in range(count):
        vision.noise(number).save(folder / f"{number}.png")
        lines.append(json.dumps(vision.record("what is it", f"is {number}", f"{number}.png")))
    (folder / "many.jsonl").write_text("\n".join(lines))
    return folder / "many.jsonl"


@slow
def test_a_small_cache_stays_within_its_bound_and_gives_the_same_run(
    zoo, tmp_path, monkeypatch, capsys
):
    data = many_records(tmp_path, 10)
    assert tower_runs(image_config(zoo, tmp_path / "roomy", data=data)) == 10

    def size():
        return sum(
            each.stat().st_size for each in cache_folder.folder().rglob("[!.]*") if each.is_file()
        )

    limit = size() - 5 * entries()[0].stat().st_size
    monkeypatch.setenv("SHARDTUNE_CACHE", cache_in(tmp_path / "small"))
    monkeypatch.setenv("SHARDTUNE_CACHE_GB", str(limit / 1e9))
    assert tower_runs(image_config(zoo, tmp_path / "tight", data=data)) > 10
    assert 0 < len(entries()) <= 5 and size() <= limit
    assert "The cache has no room" in capsys.readouterr().err
    assert_identical(tmp_path / "tight", tmp_path / "roomy")


@slow
def test_a_short_run_computes_only_the_images_that_it_uses(zoo, tmp_path):
    keys = dict(num_epochs=None, max_steps=2, records_per_step=3)
    assert (
        tower_runs(image_config(zoo, tmp_path / "run", data=many_records(tmp_path, 10), **keys))
        == 6
    )


@slow
def test_whatever_changes_the_features_gives_other_entries(zoo, tmp_path):
    other = with_another_tower(vision.saved(zoo, "idefics3"), tmp_path / "other")
    cases = [{}, {"dtype": "bfloat16"}, {"processor_kwargs": {"resample": 0}}, {"model": other}]
    for number, keys in enumerate(cases):
        assert tower_runs(image_config(zoo, tmp_path / str(number), **keys)) == IMAGES
    assert len({entry.read_bytes() for entry in entries()}) == len(cases) * IMAGES
    assert tower_runs(image_config(zoo, tmp_path / "again", lora__rank=2)) == 0


@slow
def test_a_resume_refuses_other_settings_and_another_tower(zoo, tmp_path):
    model = shutil.copytree(vision.saved(zoo, "idefics3"), tmp_path / "model")
    config = image_config(zoo, tmp_path / "run", model=model)
    run(config)
    with pytest.raises(DifferentRun, match="processor_kwargs was"):
        run(config | {"processor_kwargs": {"resample": 0}})
    shutil.copy(with_another_tower(model, tmp_path / "other") / "model.safetensors", model)
    with pytest.raises(DifferentRun, match="vision tower's weights was"):
        run(config)


@slow
def test_ranks_share_the_work_and_a_stopped_run_resumes_on_any_number(zoo, tmp_path):
    def config(name, trains, **keys):
        keys |= dict(lora__vision=trains, num_epochs=3, epsilon=1e-4)
        return image_config(zoo, tmp_path / f"{name}-{trains}", "qwen3_vl", **keys)

    cases = []
    for trains in (False, True):
        cases += [
            config("unbroken", trains, watch_tower=True),
            config("stopped", trains, stop_after=1),
            config("two", trains, copy_of=str(tmp_path / f"stopped-{trains}")),
        ]
    run_cases(2, cases)
    first, second = (facts(tmp_path / "unbroken-False", rank)["tower"] for rank in (0, 1))
    assert (len(first), len(second)) == (2, 1)
    assert len({image for step, image in first + second if step == 0}) == IMAGES
    for trains in (False, True):
        unbroken = tmp_path / f"unbroken-{trains}"
        assert len(metric(tmp_path / f"stopped-{trains}")) < 3
        assert_identical(tmp_path / f"two-{trains}", unbroken)
        run_cases(1, [config("stopped", trains)])
        assert_same_tensors(weights(tmp_path / f"stopped-{trains}"), weights(unbroken), 1e-4)


_KILLED_IN_STEP_3 = """
import os, runpy, signal
from finetune.training.loop import Stepper

train = Stepper.train

def killed(stepper, step):
    if step.number == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return train(stepper, step)

Stepper.train = killed
runpy.run_module("finetune.train", run_name="__main__")
"""


@slow
@pytest.mark.parametrize("trains", [False, True])
def test_a_killed_run_resumes_to_the_unbroken_result(zoo, tmp_path, trains):
    keys = dict(num_epochs=None, max_steps=4, records_per_step=3, no_eval=False, eval_freq=2)
    keys |= dict(data__eval_instruct_data=str(many_records(tmp_path, 2)), lora__dropout=0.2)
    killed, unbroken = (
        image_config(zoo, tmp_path / name, "gemma3", lora__vision=trains, **keys)
        for name in ("killed", "unbroken")
    )
    command = [sys.executable, "-c", _KILLED_IN_STEP_3, config_file(killed)]
    assert execute(command, check=False, timeout=200).returncode == -signal.SIGKILL
    run(killed)
    run(unbroken)
    assert "Resuming from" in (tmp_path / "killed/run.log").read_text()
    assert_identical(tmp_path / "killed", tmp_path / "unbroken")


# The second rank can open no image of the first's, and with FAILS set its tower fails.
_RANK = """
import os, runpy, sys
from model.hf import tower

def refuse_images(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".png"):
        raise FileNotFoundError(2, "No such file or directory")

def fail(*_):
    raise RuntimeError("a bad kernel")

if os.environ["RANK"] == "1":
    sys.addaudithook(refuse_images)
    if "FAILS" in os.environ:
        tower.features_of = fail
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@slow
def test_two_machines_need_no_shared_files(zoo, tmp_path):
    model = tmp_path / "first/model"
    shutil.copytree(vision.saved(zoo, "mistral3"), model)
    (tmp_path / "second").mkdir()
    configs = [
        image_config(zoo, tmp_path / f"run-{trains}", model="model", lora__vision=trains)
        for trains in (False, True)
    ]
    (tmp_path / "cases.json").write_text(json.dumps(configs))
    command = [sys.executable, "-c", _RANK, "tests.support.worker", str(tmp_path / "cases.json")]
    shared = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), PYTHONPATH=str(ROOT))
    shared |= dict(WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    ranks = []
    for rank, machine in enumerate(("first", "second")):
        own = dict(RANK=str(rank), SHARDTUNE_CACHE=cache_in(tmp_path / machine / "cache"))
        ranks.append(
            subprocess.Popen(command, cwd=tmp_path / machine, env=os.environ | shared | own)
        )
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert len(entries(tmp_path / "second/cache/data")) == IMAGES
    for config in configs:
        assert_first_loss_is_stock(config | {"model_id_or_path": str(model)})


@slow
def test_a_tower_that_fails_on_one_rank_ends_them_all(zoo, tmp_path):
    config = image_config(zoo, tmp_path / "run")
    script = tmp_path / "rank.py"
    script.write_text(_RANK)
    *launcher, _, module, path = train_command(config, 2)
    result = execute(
        [*launcher, script, module, path], False, 200, dict(PYTHONPATH=str(ROOT), FAILS="1")
    )
    assert result.returncode and "vision tower fails on it (a bad kernel)" in result.stderr
