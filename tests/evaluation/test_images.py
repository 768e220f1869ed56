"""Evaluation on images, during a run and after it, and the images that its report shows."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from finetune import api
from finetune.checkpoint.history import read_rows
from finetune.config.sections import ObjectiveConfig
from finetune.data.items import Item
from finetune.errors import UserError
from finetune.evaluation import candidates
from finetune.inference.sampler import Sampler
from finetune.inference.tools import Toolbox
from finetune.io.image_sources import ImageSource
from finetune.report.run_report import write_report
from finetune.tokenizer.conversation import Conversation, Message
from tests.support import seeing, tiny, vision
from tests.support.launch import metric, newest
from utils import evaluate

KIND = "qwen3_5"
COLOURS = {"red": (200, 20, 20), "blue": (20, 20, 200)}
SMALL = {"max_pixels": 256}
FUNCTION = """
import json
import numpy as np

def redness(prompts, completions, image, images, **columns):
    for prompt, one, listed in zip(prompts, image, images):
        assert one.size == listed[0].size == (24, 16)
        if not isinstance(prompt, str):
            shown, asked = prompt[0]["content"]
            assert shown["image"].tobytes() == one.tobytes()
            prompt = asked["text"]
        assert prompt == "what is it"
    scores = [np.asarray(one)[..., 0].mean() + n % 2 / 1e4 for n, one in enumerate(image)]
    for one in image:
        one.paste(0, (0, 0, 24, 16))  # which no other call may see
    return scores
"""
ENVIRONMENT = """
class Asking:
    def reset(self, image, question):
        return f"Say {question} is {image.width} wide"
"""


def write_squares(folder, name, numbers, answer=lambda number, colour: colour):
    """Writes records with one question, and a red or blue image of its own for each."""
    rows = []
    for number in numbers:
        colour = list(COLOURS)[number % 2]
        pixels = np.asarray(vision.noise(number)) // 8 + COLOURS[colour]
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
        row = {"image": f"{number}.png", "prompt": "what is it"}
        rows.append(row | {"completion": answer(number, colour)})
    return str(tiny.write_jsonl(folder / name, rows))


def as_trl(number, answer=""):
    return vision.record("what is it", answer, f"{number}.png")


def redness(folder, numbers):
    return np.mean([np.asarray(Image.open(folder / f"{n}.png"))[..., 0].mean() for n in numbers])


def images_on(page):
    found = re.findall(r'src="data:image/jpeg;base64,([^"]*)"', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(each)))) for each in found]


def colours_on(page):
    return ["red" if pixels[..., 0].mean() > 120 else "blue" for pixels in images_on(page)]


@pytest.fixture(scope="module")
def run(zoo, tmp_path_factory):
    """A classifier of colours, whose held-out images are 100 to 103."""
    folder = tmp_path_factory.mktemp("squares")
    (folder / "own.py").write_text(FUNCTION)
    data = dict(
        instruct_data=write_squares(folder, "train.jsonl", range(24)),
        eval_instruct_data=write_squares(folder, "held.jsonl", range(100, 104)),
    )
    keys = dict(data=data, processor_kwargs=SMALL, held_out_samples=3, sample_max_tokens=4)
    keys["metrics"] = ["exact_match", f"{folder}/own.py:redness"]
    return seeing.train(vision.saved(zoo, KIND), "", folder / "run", **keys)


@pytest.fixture(scope="module")
def tuned(zoo, run):
    return seeing.Stock(vision.saved(zoo, KIND), newest(run) / "peft", **SMALL)


def test_a_run_answers_and_shows_each_image_behind_one_question(run, tuned):
    rows = [row for row in read_rows(run, "samples") if row["step"] == 2]
    want = [tuned.answer(as_trl(number), run.parent, 4) for number in range(100, 103)]
    assert [row["answer"] for row in rows] == want
    samples = (run / "report.html").read_text().partition("Sample answers")[2]
    assert colours_on(samples) == ["red", "blue", "red"]
    scores = metric(run, "eval_redness", "eval")
    assert scores == pytest.approx([redness(run.parent, range(100, 104))] * 2, abs=1e-3)


def test_a_classifier_of_images_is_scored_as_in_transformers(run, tuned, capsys):
    result = api.evaluate(run, step="last", max_tokens=4)
    assert "TF-IDF baseline is left out" in capsys.readouterr().err
    names = {each["name"] for each in result["baselines"]}
    assert names == {candidates.BASE_WITH_LABELS, candidates.BASE_TOP_LABEL, candidates.COMMONEST}
    model = result["models"][-1]
    records = [as_trl(number, list(COLOURS)[number % 2]) for number in range(100, 104)]
    assert model["loss"] == pytest.approx(tuned.loss(records, run.parent), abs=1e-4)
    assert result["also_trained"] == 0

    def log_prob(number, label):
        record = as_trl(number, label)
        image = Image.open(run.parent / record["images"][0])
        *asked, answer = record["messages"]
        labels = vision.stock_inputs(tuned.processor, asked, [image], answer)["labels"]
        return -tuned.loss([record], run.parent) * int((labels >= 0).sum())

    rows = map(json.loads, (run / "evaluations" / "1.answers.jsonl").read_text().splitlines())
    for number, row in zip(range(100, 104), rows, strict=True):
        assert row["images"] == [f"{number}.png"]
        assert row["answers"][model["name"]] == tuned.answer(as_trl(number), run.parent, 4)
        odds = np.exp([log_prob(number, label) for label in COLOURS])
        doubt = 1 - row["confidence"][model["name"]]
        assert doubt == pytest.approx(odds.min() / odds.sum(), rel=1e-3, abs=0)
    table = (run / "report.html").read_text().partition("<h2>Answers")[2].partition("</table>")[0]
    assert colours_on(table) == [each["reference"].strip() for each in result["examples"]] != []


def test_overlap_with_training_goes_by_the_pixels(run, tmp_path, capsys):
    shutil.copy(run.parent / "0.png", tmp_path / "copy.png")
    vision.noise(5).save(tmp_path / "new.png")
    rows = [
        {"image": name, "prompt": prompt, "completion": "red"}
        for name, prompt in [("copy.png", "what is it"), ("new.png", "what is it")]
        + [("copy.png", "why")]
    ]
    data = tiny.write_jsonl(tmp_path / "new.jsonl", rows)
    result = api.evaluate(run, data, loss_only=True, no_base=True, out=tmp_path / "out.json")
    assert (result["records"], result["also_trained"]) == (3, 1)
    assert "1 of these records ask something new about an image" in capsys.readouterr().err


def test_checkpoints_with_other_processor_settings_are_not_compared(zoo, run):
    with pytest.raises(UserError, match="has other processor_kwargs than"):
        api.evaluate([run, seeing.trained(zoo, KIND, adapts_tower=True)])


def test_a_base_alone_takes_processor_settings(zoo, run, tmp_path):
    base, out = vision.saved(zoo, KIND), tmp_path / "out.json"
    files = ["--model", base, "--data", run.parent / "held.jsonl", "--out", out]
    evaluate.main([*map(str, files), "--loss_only", "--processor_kwargs.max_pixels=256"])
    records = [as_trl(number, list(COLOURS)[number % 2]) for number in range(100, 104)]
    want = pytest.approx(seeing.Stock(base, **SMALL).loss(records, run.parent), abs=1e-4)
    assert json.loads(out.read_text())["models"][0]["loss"] == want
    assert seeing.Stock(base).loss(records, run.parent) != want


def test_an_environment_gets_the_image_and_its_observation_keeps_it(tmp_path):
    (tmp_path / "own.py").write_text(ENVIRONMENT)
    toolbox = Toolbox(ObjectiveConfig("grpo", environment=f"{tmp_path}/own.py:Asking"), {})
    vision.noise(0).save(tmp_path / "a.png")
    question = Message("user", "<image>what", images=[ImageSource("a", str(tmp_path / "a.png"))])
    asked = Conversation([question], has_text_prompt=True)
    item = Item(0, tmp_path / "data.jsonl", 1, {"image": "a.png", "question": "what"}, asked)
    (message,) = toolbox.opening(asked, item, *toolbox.environments([item])).messages
    assert (message.content, message.images) == ("<image>Say what is 24 wide", question.images)


def test_a_page_embeds_no_file_but_the_runs_own_thumbnails(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("evaluations"))
    vision.noise(0).save(tmp_path / "private.jpg")
    first, *_ = sorted((copy / "thumbnails").iterdir())
    first.unlink()
    first.symlink_to(tmp_path / "private.jpg")
    row = {"step": 0, "prompt": "x", "answer": "y", "thumbnails": ["../../private", first.stem]}
    (copy / "samples.jsonl").write_text(json.dumps(row) + "\n")
    assert images_on(write_report(copy).read_text()) == []


@pytest.mark.extended
def test_the_base_is_shown_examples_with_their_images(zoo, tmp_path, monkeypatch):
    def answer(number, colour):
        return f"{colour} {number}"

    data = dict(
        instruct_data=write_squares(tmp_path, "train.jsonl", range(6), answer),
        eval_instruct_data=write_squares(tmp_path, "held.jsonl", [100], answer),
    )
    keys = dict(data=data, processor_kwargs=SMALL, quantize="int8", max_steps=1)
    run = seeing.train(vision.saved(zoo, KIND), "", tmp_path / "run", **keys)
    prompts = []
    add = Sampler.add

    def noting(sampler, requests):
        prompts.extend(np.asarray(request.prompt) for request in requests)
        return add(sampler, requests)

    monkeypatch.setattr(Sampler, "add", noting)
    result = api.evaluate(run, max_tokens=2)
    assert sorted(len(set(prompt[prompt < 0])) for prompt in prompts) == [1, 1, 1, 4]
    plain = next(each for each in result["baselines"] if each["name"] == candidates.UNQUANTISED)
    theirs = seeing.Stock(vision.saved(zoo, KIND), **SMALL)
    assert plain["loss"] == pytest.approx(theirs.loss([as_trl(100, "red 100")], tmp_path), abs=1e-4)


@pytest.mark.extended
def test_rewards_get_the_images_and_rollouts_only_name_thumbnails(zoo, tmp_path):
    write_squares(tmp_path, "unused.jsonl", range(6))
    (tmp_path / "own.py").write_text(FUNCTION)

    def prompts(name, numbers):
        rows = [{"prompt": as_trl(n)["messages"][:1], "image": f"{n}.png"} for n in numbers]
        return str(tiny.write_jsonl(tmp_path / name, rows))

    data = dict(
        instruct_data=prompts("train.jsonl", range(4)),
        eval_instruct_data=prompts("held.jsonl", (4, 5)),
    )
    objective = dict(rewards=[f"{tmp_path}/own.py:redness"], group_size=2, max_tokens=4)
    keys = dict(data=data, objective=objective, processor_kwargs=SMALL, max_steps=1)
    run = seeing.train(vision.saved(zoo, KIND), "", tmp_path / "run", **keys)
    assert metric(run, "reward") == pytest.approx([redness(tmp_path, range(4))], abs=1e-3)
    lines = (run / "rollouts.jsonl").read_text().splitlines()
    assert lines and all(len(line) < 400 and "thumbnails" in line for line in lines)
    best, worst = (run / "report.html").read_text().split("The worst held-out")
    assert set(colours_on(best)) == {"red"} and colours_on(worst)[0] == "blue"
    model = api.evaluate(run, no_base=True)["models"][-1]
    assert model["metrics"]["reward"] == pytest.approx(redness(tmp_path, (4, 5)), abs=1e-3)
