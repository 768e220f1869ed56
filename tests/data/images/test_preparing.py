"""How records with images are split, and how the images are checked."""

import itertools
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from finetune.data import encoding
from finetune.io import cache_folder, images
from model.sample import image_ids
from tests.data.images.records import QA, png, write


def questions(*groups):
    """Returns a record for each group of seeds, with those images and a question of its own."""
    for seed in {seed for group in groups for seed in group}:
        write(f"{seed}.png", png(seed, (8, 8)))
    return [
        {
            "question": f"Is it {number}?",
            "answer": f"It is {number}",
            "images": [f"{seed}.png" for seed in group],
        }
        for number, group in enumerate(groups)
    ]


def sides(data):
    def images_in(parts):
        return {image for part in parts for each in part.samples() for image in image_ids(each.ids)}

    return images_in(data.train), images_in(data.evaluation)


@pytest.mark.parametrize("weight", [1, 3])
def test_records_that_share_an_image_stay_on_one_side(prepare, weight):
    rows = questions(*[[n] for n in range(24)] * 2, *[[n, n + 12] for n in range(6)])
    sources = [{"path": write("a.jsonl", rows[:24]), "weight": weight}, write("b.jsonl", rows[24:])]
    for seed in range(3):
        trained, held_out = sides(
            prepare(sources, {"seed": seed, "num_epochs": 1}, eval_fraction=0.2)
        )
        assert len(trained) > len(held_out) > 0 and not trained & held_out


def test_an_example_that_every_record_shows_joins_none(prepare):
    source = write("a.jsonl", questions(*[[99, n] for n in range(10)] * 3))
    trained, held_out = sides(prepare(source, eval_fraction=0.2))
    assert (len(trained), len(held_out), len(trained & held_out)) == (9, 3, 1)


def test_the_pages_of_a_document_with_many_questions_stay_on_one_side(prepare):
    source = write("a.jsonl", questions(*[[98, 99]] * 25, *[[n] for n in range(75)]))
    for seed in range(3):
        trained, held_out = sides(prepare(source, {"seed": seed}, eval_fraction=0.1))
        assert held_out and not trained & held_out


def test_questions_about_one_image_are_still_split(prepare):
    data = prepare(write("a.jsonl", questions(*[[0]] * 10)), eval_fraction=0.2)
    assert [len(parts[0].rows) for parts in (data.train, data.evaluation)] == [8, 2]


def test_workers_decode_each_image_once_and_their_copies_outlive_them(prepare, monkeypatch):
    decode = images.decoded

    def noted(content):
        with open("decoded.txt", "a") as file:
            print(os.getpid(), file=file)
        return decode(content)

    monkeypatch.setattr(images, "decoded", noted)
    monkeypatch.setattr(encoding, "worker_count", lambda: 2)
    monkeypatch.setattr(encoding, "CHUNK_RECORDS_WITH_IMAGES", 4)
    monkeypatch.setenv(cache_folder.LIMIT_VARIABLE, "0")
    contents = [png(1000 + seed, (8, 8 + seed % 3)) for seed in range(20)]
    source = write("a.parquet", [QA | {"image": content} for content in contents])
    for seq_len in (400, 401):
        data = prepare(source, {"seq_len": seq_len})
    processes = Path("decoded.txt").read_text().split()
    assert (len(processes), processes.count(str(os.getpid()))) == (20, 4)
    cache_folder.prune()
    firsts = [int(np.min(sample.ids)) for sample in data.train[0].samples()]
    assert [images.known[image].read() for image in firsts] == contents


def test_a_long_check_says_how_far_it_is(prepare, monkeypatch, capsys):
    source = write("a.jsonl", [QA | {"image": name} for name in ("a.png", "b.png")])
    prepare(source)
    assert "Checked" not in capsys.readouterr().out
    clock = SimpleNamespace(monotonic=itertools.count(step=60).__next__)
    monkeypatch.setattr("finetune.data.image_list.time", clock)
    prepare(source)
    assert "Checked 2 images so far." in capsys.readouterr().out
