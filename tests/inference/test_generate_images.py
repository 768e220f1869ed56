"""`generate` and `verify` with images, against transformers' own generation."""

import io
import json
import shutil

import pandas
import pytest
from PIL import Image

from finetune import api
from finetune.checkpoint.format import read_record
from finetune.errors import UserError
from finetune.report.verdict import summarise
from tests.support import launch, seeing, tiny, vision
from tests.support.launch import execute, newest, torchrun
from utils import generate, verify

KIND = "qwen3_5"
LIMIT = ["--max_tokens", "6"]


@pytest.fixture(scope="module")
def run(zoo):
    return seeing.trained(zoo, KIND, adapts_tower=True)


@pytest.fixture(scope="module")
def base(zoo):
    return vision.saved(zoo, KIND)


@pytest.fixture(scope="module")
def tuned(base, run):
    return seeing.Stock(base, newest(run) / "peft")


@pytest.fixture
def images(tmp_path, monkeypatch):
    folder = tmp_path / "data"
    folder.mkdir()
    vision.write_records(folder)
    monkeypatch.chdir(folder)
    return folder


def printed(text):
    return generate.printable(text).replace("\n", "\n" + " " * 7)


def test_the_summary_suggests_an_image_only_after_a_run_with_images(zoo, run, tmp_path, capsys):
    launch.run(zoo.config(tmp_path / "text", zoo.hf(), max_steps=1))
    summary = capsys.readouterr().out
    assert "Try it:" in summary and "--image" not in summary
    summarise(run, read_record(run))
    assert " --image FILE" in capsys.readouterr().out


def test_compare_shows_both_answers_with_each_image_at_its_mark(base, run, tuned, images, capsys):
    shown = ["--image", "a.png", "--image", "tall.png", "--prompt", "is <image> like <image> too"]
    generate.main(["--checkpoint", str(run), "--compare", *shown, *LIMIT])
    record = vision.record("", "", "a.png", "tall.png")
    mark = {"type": "image"}
    texts = [{"type": "text", "text": text} for text in ("is ", " like ", " too")]
    record["messages"][0]["content"] = [texts[0], mark, texts[1], mark, texts[2]]
    before, after = (model.answer(record, images, 6) for model in (seeing.Stock(base), tuned))
    assert before != after
    assert capsys.readouterr().out.endswith(f"base:  {printed(before)}\ntuned: {printed(after)}\n")


def test_a_chat_shows_its_image_once_at_its_start(run, tuned, images, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("what is it\nand why\n"))
    generate.main(["--checkpoint", str(run), "--image", "b.png", *LIMIT])
    record = vision.record("what is it", "", "b.png")
    first = tuned.answer(record, images, 6)
    record["messages"][1]["content"][0]["text"] = first
    record["messages"] += vision.record("and why", "")["messages"]
    second = tuned.answer(record, images, 6)
    assert capsys.readouterr().out.endswith(generate.printable(f"{first}\n{second}\n"))


def test_the_api_takes_paths_and_pil_images_and_a_bases_processor_settings(base, images, capsys):
    records = [vision.record("what is it", "", name) for name in ("a.png", "tall.png")]
    theirs = seeing.Stock(base, max_pixels=256)
    want = [theirs.answer(record, images, 6) for record in records]
    assert want != [seeing.Stock(base).answer(record, images, 6) for record in records]
    options = dict(model=base, max_tokens=6, processor_kwargs={"max_pixels": 256})
    each = [[images / "a.png"], [Image.open("tall.png")]]
    assert api.generate(prompts=["what is it"] * 2, images=each, **options) == want
    shown = ["--image", "tall.png", "--prompt", "what is it", *LIMIT]
    generate.main(["--model", str(base), "--processor_kwargs.max_pixels", "256", *shown])
    assert capsys.readouterr().out.endswith(generate.printable(want[1]) + "\n")


def test_mistakes_are_refused_before_the_weights_load(zoo, base, run, images, monkeypatch):
    monkeypatch.setattr("finetune.inference.saved_model.build_engine", None)
    (images / "cut.png").write_bytes((images / "a.png").read_bytes()[:90])
    model = ["--model", base, "--prompt", "what"]
    for arguments, message in [
        ([*model, "--image", "none.png"], "--image: the image none.png does not exist"),
        (["--model", base, "--image", "cut.png"], "cut.png is cut short"),
        ([*model, "--prompt", "<image><image>", "--image", "a.png"], r"1 image\(s\), and 2 mark"),
        (["--model", zoo.hf(), "--image", "a.png"], "takes no images"),
        (["--model", zoo.hf(), "--input", "records.jsonl", "--output", "o.jsonl"], "no images"),
        ([*model, "--image", "a.png", "--processor_kwargs.do_split", "false"], "is not a setting"),
        (["--checkpoint", run, "--processor_kwargs.do_resize", "false"], "keeps those"),
        (["--model", base, "--input", "x", "--output", "y", "--image", "a.png"], "their own"),
    ]:
        with pytest.raises(UserError, match=message):
            generate.main(list(map(str, arguments)))
    with pytest.raises(UserError, match=r"1 list\(s\) for 2 prompt"):
        api.generate(model=base, prompts=["a", "b"], images=[["a.png"]])


def test_marks_without_images_stop_a_file_as_they_stop_training(zoo, base, images):
    def answer(model, rows, *flags):
        output = images / f"{len(list(images.iterdir()))}.out.jsonl"
        files = ["--input", tiny.write_jsonl(images / "in.jsonl", rows), "--output", output]
        generate.main(list(map(str, ["--model", model, *files, "--max_tokens", 1, *flags])))
        return tiny.read_jsonl(output)

    marked, plain = {"prompt": "<image>what"}, {"prompt": "what"}
    with pytest.raises(UserError, match="2 record.* have the mark <image>, and none has an image"):
        answer(base, [marked, marked, plain])
    with pytest.raises(UserError, match=r"line 1: there are 0 image\(s\), and 1 mark"):
        answer(base, [marked, *[plain] * 250, plain | {"image": "a.png"}])
    assert len(answer(base, [marked, plain])) == 2
    assert len(answer(base, [marked], "--data.ignore_fields", "[image]")) == 1
    assert len(answer(zoo.hf(), [marked])) == 1


@pytest.mark.parametrize("form", ["messages", "own column", "bytes"])
@pytest.mark.quick_every(2)
def test_answered_rows_keep_their_images_in_another_folder(
    run, tuned, images, tmp_path, monkeypatch, form
):
    names = ["a.png", "b.png"]
    records = [vision.record("what is it", "x", name) for name in names]
    flags = {}
    source = tiny.write_jsonl(images / "new.jsonl", records)
    if form == "own column":
        rows = [{"scan": name, "prompt": "what is it"} for name in names]
        source, flags = tiny.write_jsonl(images / "new.jsonl", rows), {"images": "scan"}
    elif form == "bytes":
        cells = [{"bytes": (images / name).read_bytes(), "path": name} for name in names]
        source = images / "new.parquet"
        pandas.DataFrame({"image": cells, "prompt": "what is it"}).to_parquet(source)
    out = tmp_path / "out" / "rows.jsonl"
    want = [tuned.answer(record, images, 6) for record in records]
    assert want[0] != want[1]
    unnamed = [{"filename": "a.png", "prompt": "what is it"}]
    with pytest.raises(UserError, match="would go unused: filename"):
        api.generate(run, input=tiny.write_jsonl(images / "unnamed.jsonl", unnamed), output=out)
    options = dict(input=source, output=out, columns=flags, max_tokens=6)
    assert api.generate(run, **options) == want
    assert ("generated_from" in tiny.read_jsonl(out)[0]) == (form == "own column")

    moved = tmp_path / "elsewhere"
    moved.mkdir()
    shutil.copy(out, moved)
    vision.noise(7).save(moved / "a.png")
    monkeypatch.chdir(moved)
    assert api.generate(run, input="rows.jsonl", output="again.jsonl", max_tokens=6) == want
    if form != "bytes":
        vision.noise(8).save(images / "b.png")
        with pytest.raises(UserError, match="another job. What differs: the input"):
            api.generate(run, **options)


@pytest.mark.parametrize("kind", ["qwen3_5", "idefics3", "gemma3", "gemma4"])
@pytest.mark.quick_every(8)
def test_verify_runs_the_images_through_both_towers(zoo, images, tmp_path, kind):
    run = seeing.trained(zoo, kind, adapts_tower=kind != "gemma3")
    data = ["--data", "records.jsonl", "--batches", "7"]
    assert verify.main(["--checkpoint", str(run), *data]) == 0
    blind = shutil.copytree(vision.saved(zoo, kind), tmp_path / "other")
    model = vision.random_model(kind)
    for name, tensor in model.named_parameters():
        tensor.data *= 1.1 if "vis" in name else 1
    model.save_pretrained(blind)
    with_other_tower = ["--model", str(vision.saved(zoo, kind)), "--baseline", str(blind)]
    assert verify.main([*with_other_tower, *data]) == 1


@pytest.mark.slow
def test_two_ranks_generate_and_evaluate_as_transformers(run, tuned, images):
    shown = ["--image", images / "b.png", "--prompt", "what is it", *LIMIT]
    said = execute([*torchrun(2), "-m", "utils.generate", "--checkpoint", run, "--compare", *shown])
    want = tuned.answer(vision.record("what is it", "", "b.png"), images, 6)
    assert said.stdout.endswith(f"tuned: {printed(want)}\n")
    files = ["--checkpoint", run, "--data", images / "records.jsonl", "--out", images / "out.json"]
    execute([*torchrun(2), "-m", "utils.evaluate", *files, *LIMIT])
    loss = json.loads((images / "out.json").read_text())["models"][-1]["trained"]["loss"]
    assert loss == pytest.approx(
        tuned.loss(tiny.read_jsonl(images / "records.jsonl"), images), abs=1e-4
    )
