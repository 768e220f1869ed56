"""The tokens and tensors of images equal those of each family's stock processor."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from finetune.data.fields import ReadState
from finetune.data.records.forms import read_record
from finetune.errors import UserError
from finetune.io.hub import locate
from finetune.tokenizer.conversation import RecordError, SetupError
from finetune.tokenizer.opening import open_codec
from tests.support import vision
from tests.support.conversations import said

KINDS = ["idefics3", "mistral3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"]
IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def samples(codec, messages, images, folder):
    for number, image in enumerate(images):
        image.save(folder / f"{number}.png")
    record = {"messages": messages, "images": [f"{number}.png" for number in range(len(images))]}
    return codec.samples(read_record(record, ReadState(folder=str(folder))), Counter())


def with_placeholders(codec, tokens):
    return [codec.image_processor.placeholder if token < 0 else token for token in tokens]


def asking(codec, image, folder, question="what"):
    messages = vision.record(question, "dots", "x")["messages"]
    (sample,) = samples(codec, messages, [image], folder)
    return with_placeholders(codec, sample.tokens[: sample.spans[0][0]]), messages[:1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_with_images_in_later_turns(zoo, tmp_path, kind):
    folder = vision.saved(zoo, kind)
    codec, stock = open_codec(locate(str(folder))), vision.stock_processor(folder)
    messages = [
        # Gemma 4's template adds a space to a system prompt in parts, and not to the same as text.
        said("system", "be brief" if kind == "gemma4" else [text("be brief")]),
        said("user", [text("hello")]),
        said("assistant", [text("hi")]),
        said("user", [text("see "), IMAGE, text(" and\n"), IMAGE]),
        said("assistant", [text("two")]),
        said("user", [IMAGE, text("and this")]),
        said("assistant", [text("one")]),
    ]
    images = [vision.noise(0), vision.noise(1, (16, 40)), vision.noise(2, (9, 9))]
    found = samples(codec, messages, images, tmp_path)
    contexts = [sample.tokens[:start] for sample in found for start, _ in sample.spans]
    for context, turn, count in zip(contexts, (2, 4, 6), (0, 2, 3), strict=True):
        wanted = vision.stock_inputs(stock, messages[:turn], images[:count])["input_ids"][0]
        assert with_placeholders(codec, context) == wanted.tolist()
        assert len({token for token in context if token < 0}) == count


@pytest.mark.parametrize("kind", KINDS)
def test_tiny_images_and_mentions_of_special_tokens(zoo, tmp_path, kind):
    folder = vision.saved(zoo, kind)
    codec, stock = open_codec(locate(str(folder))), vision.stock_processor(folder)
    processor = codec.image_processor
    for size in ((1, 1), (3, 3), (20, 3), (20, 1)):  # an edge may be taken for the channels
        image = Image.new("RGB", size, (250, 120, 10))
        ids, messages = asking(codec, image, tmp_path)
        assert ids == vision.stock_inputs(stock, messages, [image])["input_ids"][0].tolist()
        enlarged = image.resize((8 * size[0], 8 * size[1]))
        found, wanted = (processor.inputs_of(each)["pixel_values"] for each in (image, enlarged))
        assert torch.equal(found.unique(), wanted.unique())
    family = vision.FAMILIES[kind]
    mentions = " ".join(
        {processor.mark, *family["tokens"].values(), stock.tokenizer.eos_token} - {"<image>"}
    )
    with_mentions, _ = asking(codec, image, tmp_path, f"what is {mentions} for")
    assert mentions in codec.decode(with_mentions)
    special = sorted(codec.special_ids)
    counts = [np.bincount(each, minlength=vision.VOCAB)[special] for each in (with_mentions, ids)]
    assert (counts[0] == counts[1]).all()

    with pytest.raises(RecordError, match="201 x 1 pixels is over 200 times as long"):
        asking(codec, Image.new("RGB", (201, 1)), tmp_path)


@pytest.mark.parametrize(
    "kind, kwargs, for_stock",
    [
        ("qwen3_vl", {"max_pixels": 256}, {"size": {"shortest_edge": 256, "longest_edge": 256}}),
        ("qwen3_vl", {"min_pixels": 1024}, {"size": {"shortest_edge": 1024, "longest_edge": 1024}}),
        ("qwen3_5", {"size": {"shortest_edge": 64, "longest_edge": 128}}, None),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}, None),
        ("gemma4", {"max_soft_tokens": 140}, None),
        ("idefics3", {"do_image_splitting": False}, None),
        ("mistral3", {"size": {"longest_edge": 16}}, None),
    ],
)
def test_settings_take_effect(zoo, tmp_path, kind, kwargs, for_stock):
    folder = shutil.copytree(vision.saved(zoo, kind), tmp_path / "model")
    stock = vision.stock_processor(folder)
    if kind.startswith("qwen"):  # as Qwen2.5-VL's file has them
        path = folder / "preprocessor_config.json"
        older = {"min_pixels": 256, "max_pixels": 1024}
        path.write_text(json.dumps(json.loads(path.read_text()) | older))
    codec = open_codec(locate(str(folder)), processor_kwargs=kwargs)
    image = vision.noise(0, (40, 16))
    ids, messages = asking(codec, image, tmp_path)
    prompt = stock.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    call = dict(text=[prompt], images=[[image]], add_special_tokens=False, return_tensors="pt")
    wanted = stock(**call, **for_stock or kwargs)
    assert ids == wanted["input_ids"][0].tolist() != stock(**call)["input_ids"][0].tolist()
    assert torch.equal(
        codec.image_processor.inputs_of(image)["pixel_values"], wanted["pixel_values"]
    )


@pytest.mark.parametrize(
    "kind, kwargs, message",
    [
        ("qwen3_vl", {"max_pixel": 256}, "max_pixel is not a setting.*Did you mean max_pixels"),
        ("qwen3_vl", {"max_pixels": "many"}, "refuses processor_kwargs.*max_pixels"),
        ("qwen3_vl", {"max_pixels": 0}, "should be above 0"),
        ("qwen3_vl", {"min_pixels": 512, "max_pixels": 256}, "is above max_pixels"),
        ("qwen3_vl", {"min_pixels": 10**10}, "could enlarge an image"),
        ("mistral3", {"patch_size": 8}, "fixed by the model's weights"),
        ("idefics3", {"do_image_splitting": "sometimes"}, "refuses processor_kwargs"),
        ("idefics3", {"size": {"longest_edge": 10**5}}, "could enlarge an image"),
        (
            "idefics3",
            {"size": {"longest_edge": 4096}, "max_image_size": {"longest_edge": 1}},
            "tiles",
        ),
        ("gemma3", {"size": {"height": 10**5, "width": 10**5}}, "could enlarge an image"),
        ("gemma4", {"max_soft_tokens": 10**9}, "refuses processor_kwargs"),
    ],
)
def test_bad_settings_are_refused_before_any_record(zoo, kind, kwargs, message):
    with pytest.raises(UserError, match=message):
        open_codec(locate(str(vision.saved(zoo, kind))), processor_kwargs=kwargs)


@pytest.mark.parametrize(
    "parts, message",
    [
        ("{% for part in m.content %}{{ part.text }}{% endfor %}", r"0 time\(s\) for 1 image"),
        ("<image>", "would drop the text beside an image"),
    ],
)
def test_a_template_that_drops_a_part_is_refused(zoo, tmp_path, parts, message):
    template = (
        "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
        + parts
        + "{% endif %}<end_of_utterance>{% endfor %}"
        + "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    codec = open_codec(locate(str(vision.saved(zoo, "idefics3"))), template)
    with pytest.raises(SetupError, match=message):
        asking(codec, vision.noise(0), tmp_path)


def test_a_processor_in_the_models_folder_is_never_run(zoo, tmp_path):
    folder = shutil.copytree(vision.saved(zoo, "idefics3"), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: pass\n")
    own = {"AutoImageProcessor": "own.Own", "AutoProcessor": "own.Own"}
    settings = {"image_processor_type": "Own", "processor_class": "Own", "auto_map": own}
    for name in ("preprocessor_config.json", "processor_config.json"):
        (folder / name).write_text(json.dumps(settings))
    with pytest.raises(UserError, match="can't take images here"):
        asking(open_codec(locate(str(folder))), vision.noise(0), tmp_path)
    assert not (tmp_path / "ran").exists()
