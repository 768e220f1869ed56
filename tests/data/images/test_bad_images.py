"""What is refused, and what stays text."""

import json
import random
import re
from pathlib import Path

import pytest

from finetune.errors import BadData
from tests.data.images.records import (
    A64,
    A_URL,
    ANSWER,
    ONE_IMAGE,
    QA,
    TEXT,
    A,
    B,
    chat,
    marked,
    tokens,
    write,
)
from tests.support import vision
from tests.support.conversations import said
from tests.support.records import damaged


def after_answer(*messages):
    return {"messages": [said("user", "What?"), ANSWER, *messages]}


SHOWN = [{"type": "image", "image": "a.png"}]
REFUSED = [
    (marked("<image><image>What?", images=["a.png"]), "1 image(s), and 2 mark(s)"),
    (marked("<image>What?", images=["a.png", "b.png"]), "2 image(s), and 1 mark(s)"),
    (marked("<image>What?", images=[]), "0 image(s), and 1 mark(s)"),
    (chat({"type": "image"}, TEXT), "0 image(s), and 1 mark(s)"),
    (chat(*SHOWN, TEXT, images=["b.png"]), "1 image(s), and 0 mark(s)"),
    (QA | {"image": "a.png", "photo": "b.png"}, "both image and photo hold images"),
    (QA | {"image": "a.png", "answer": "<image>"}, "only a user's message may show"),
    (after_answer(said("user", SHOWN)), "follows the last answer"),
    (after_answer(said("assistant", SHOWN)), "(assistant) has an image"),
    ({"messages": [said("system", SHOWN), *after_answer()["messages"]]}, "(system) has an image"),
    (chat({"type": "tool_result", "content": SHOWN}), "Only a user's message may show an image"),
    (chat({"type": "input_image", "file_id": "file-1"}, TEXT), "only named by its id"),
    (QA | {"image": "s3://bucket/a.png"}, "a kind of URL that is not fetched"),
    (QA | {"image": "data:image/png;base64,é"}, "not valid base64"),
    (QA | {"image": 7}, "should be a path, a URL or"),
    (QA | {"image": "a.mp4"}, "the image a.mp4 is video"),
    (QA | {"image": "data:audio/wav;base64,AAAA"}, "is audio"),
    (marked("<video>What?", videos=["a.mp4"]), "videos holds video"),
    (marked("<audio>What?", audios=["a.wav"]), "audios holds audio"),
    ({"text": "Dots", "audio_path": "a.wav"}, "audio_path holds audio"),
    (
        chat({"type": "input_audio", "input_audio": {"data": "AAAA"}}),
        "input_audio. Audio and video",
    ),
    (chat({"inline_data": {"mime_type": "video/mp4", "data": "AAAA"}}), "is video"),
    (chat({"video": {"format": "mp4", "source": {"bytes": "AAAA"}}}), "video. Audio and video"),
]


def test_what_cant_be_shown_is_refused_with_its_line(prepare):
    source = write("a.jsonl", [QA, *(record for record, _ in REFUSED)])
    problems = prepare(source, on_error="skip", max_bad_share=1).bad_records()
    assert len(problems) == len(REFUSED)
    for line, (problem, (_, message)) in enumerate(zip(problems, REFUSED, strict=True), 2):
        assert problem.startswith(f"{source}, line {line}: ") and message in problem


def test_a_damaged_record_is_bad_or_keeps_its_image(prepare):
    rng = random.Random(0)
    forms = [form for form in ONE_IMAGE.values() if "~/a.png" not in form.values()]
    rows = [*forms, *(damaged(form, rng) for form in forms * 20)]
    data = prepare(write("a.jsonl", rows), strict=False, on_error="skip", max_bad_share=1)
    ((_, entry),) = data.sources
    kept = set(entry.index["line"].tolist())
    assert len(kept) + len(data.bad_records()) == len(rows) > len(kept) > 2 * len(forms)
    without = entry.index["line"][entry.index["image_tokens"] == 0].tolist()
    for line in without:
        assert not re.search(f"a.png|{A64[:20]}", json.dumps(rows[line - 1]))


def test_an_image_beside_plain_text_is_not_dropped(prepare):
    source = write("a.jsonl", [QA, {"text": "Dots", "image_path": "a.png"}])
    with pytest.raises(BadData, match="line 2: .* would go unused: image_path"):
        prepare(source)


@pytest.mark.parametrize("text_records", [1, 250])
def test_a_mark_is_text_only_in_a_source_without_images(prepare, text_records):
    rows = [marked("<image>What?"), *[QA] * text_records]
    as_text = tokens(prepare(write("a.jsonl", rows)))
    assert min(as_text[0][0]) >= 0
    source = write("a.jsonl", [*rows, QA | {"image": "a.png"}])
    with pytest.raises(BadData, match=r"line 1: there are 0 image\(s\), and 1 mark"):
        prepare(source)
    assert tokens(prepare(source, ignore_fields=["image"]))[:-1] == as_text


def test_marks_in_most_records_need_images(prepare):
    source = write("a.jsonl", [marked("<image>What?", image_id="17")] * 2 + [QA])
    with pytest.raises(BadData, match="2 record.* have the mark <image>, and none has an image"):
        prepare(source)
    assert min(tokens(prepare(source, ignore_fields=["image"]))[0][0]) >= 0


@pytest.mark.parametrize(
    "fields, lost",
    [
        ({"url": "https://localhost/a.png"}, "url"),
        ({"filename": "elsewhere.png"}, "filename"),
        ({"image": "a.png", "reference_path": "b.png"}, "reference_path"),
        ({"image": A_URL, "reference_path": "b.png"}, "reference_path"),
        ({"image": A_URL, "filename": "a.png"}, None),
        ({"image": "a.png", "filename": "gone.png", "url": "https://localhost/a.png"}, None),
    ],
)
def test_a_field_named_like_metadata_does_not_hide_an_image(prepare, expected, fields, lost):
    source = write("a.jsonl", QA | fields)
    if lost:
        with pytest.raises(BadData, match=f"would go unused: {lost} "):
            prepare(source)
    else:
        assert tokens(prepare(source)) == expected("a.png")


def test_a_template_shows_a_column_of_images_whatever_its_name(prepare, expected):
    table = write("a.csv", "before,after,answer\nb.png,a.png,Dots")
    assert tokens(prepare(table, prompt="{before}{after}What?")) == expected("b.png", "a.png")
    table = write("a.csv", "link,image,answer\na.png,library/nginx,Dots\na.txt,a/b,Dots")
    found = tokens(prepare(table, prompt="{link} {image}"))
    assert found == expected(question="a.png library/nginx") + expected(question="a.txt a/b")


def test_a_link_that_is_pointed_at_other_images_is_noticed(prepare, expected):
    table = write("splits/a.csv", "image,question,answer\n../images/x.png,What?,Dots")
    link = Path("data/images")
    for name, content in (("a", A), ("b", B)):
        write(f"{name}/x.png", content)
        link.unlink(missing_ok=True)
        link.symlink_to(name)
        assert tokens(prepare(table)) == expected(f"{name}.png")


def test_an_ignored_image_column_is_not_opened_and_may_be_text(prepare, expected):
    table = write("a.csv", "image,answer\nmissing.png,Dots")
    found = prepare(table, prompt="{image}", ignore_fields=["image"])
    assert tokens(found) == expected(question="missing.png")
    table = write("a.csv", "picture,answer\nA calm sea,Dots")
    assert tokens(prepare(table, prompt="{picture}")) == expected(question="A calm sea")


def test_bad_images_are_found_together_and_noticed_once_they_are_replaced(prepare, expected):
    write("cut.png", A[:200])
    write("page.png", "<html>")
    names = ["a.png", "cut.png", "page.png", "gone.png", "also gone.png"]
    source = write("a.jsonl", [QA | {"image": name} for name in names])
    with pytest.raises(BadData) as stop:
        prepare(source)
    cut, page, gone, _ = str(stop.value).splitlines()
    assert cut.startswith(f"{source}, line 2: the image cut.png is cut short")
    assert page.startswith(f"{source}, line 3: the image page.png is not an image")
    assert re.match(f"{source}, line 4: the image gone.png does not exist.* 2 records have", gone)
    skipping = {"on_error": "skip", "max_bad_share": 1}
    assert tokens(prepare(source, **skipping)) == expected("a.png")
    for count, name in enumerate(names[1:], 1):
        write(name, B)
        assert tokens(prepare(source, **skipping)) == expected("a.png") + expected("b.png") * count


def test_an_edited_image_changes_the_identity_and_another_format_does_not(prepare):
    source = write("a.jsonl", QA | {"image": "a.png"})
    before = prepare(source).identity()
    vision.noise(0).save("data/a.png", "BMP")
    assert prepare(source).identity() == before
    write("a.png", B)
    assert prepare(source).identity() != before


def test_no_length_cuts_an_image(prepare):
    turns = [said("user", "<image>What?"), ANSWER] * 2
    source = write("a.jsonl", {"messages": turns, "images": ["a.png", "b.png"]})
    ((whole, mask),) = tokens(prepare(source))
    each = sum(token < 0 for token in whole) // 2
    counts = set()
    for seq_len in range(len(whole) - 1, mask.index(True), -9):
        ((ids, _),) = tokens(prepare(source, {"seq_len": seq_len}, too_long="truncate"))
        counts.add(sum(token < 0 for token in ids))
    assert counts == {each, 2 * each}
    for too_long in ("stop", "skip", "truncate"):
        with pytest.raises(BadData, match="set processor_kwargs"):
            prepare(
                source,
                {"seq_len": len(whole) - 2 * each if too_long == "stop" else 16},
                too_long=too_long,
            )
