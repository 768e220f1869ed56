"""Two images, and records and files that show them."""

import base64
import io
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.data.helpers import jsonl
from tests.support import vision
from tests.support.conversations import said


def png(seed, size=(24, 16)):
    file = io.BytesIO()
    vision.noise(seed, size).save(file, "PNG")
    return file.getvalue()


A, B = png(0), png(1)
A64, B64 = (base64.b64encode(each).decode() for each in (A, B))
A_URL, B_URL = (f"data:image/png;base64,{each}" for each in (A64, B64))
TEXT = {"type": "text", "text": "What?"}
ANSWER = said("assistant", "Dots")
QA = {"question": "What?", "answer": "Dots"}
LOCAL = {"image_hosts": ["127.0.0.1"]}


def chat(*parts, **fields):
    return {"messages": [said("user", list(parts)), ANSWER], **fields}


def marked(text, **fields):
    return {"messages": [said("user", text), ANSWER], **fields}


def write(name, content):
    path = Path("data", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [content] if isinstance(content, dict) else content
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_bytes(jsonl(rows))
    return str(path)


def tokens(data):
    samples = [sample for part in data.train for sample in part.samples()]
    return [(sample.ids.tolist(), sample.loss_mask.tolist()) for sample in samples]


ONE_IMAGE = {
    **{name: QA | {name: "a.png"} for name in ("image", "img", "Image Path", "image_url", "photo")},
    "a list": QA | {"images": ["a.png"]},
    "backslashes": QA | {"image": "..\\data\\a.png"},
    "home": QA | {"image": "~/a.png"},
    "a data URL": QA | {"image": A_URL},
    "bare base64": QA | {"image_base64": A64},
    "bytes and their origin": QA | {"image": A_URL, "image_path": "coco/1.png"},
    "an empty second column": QA | {"image_1": "a.png", "image_2": "", "video": None},
    "TRL's image": chat({"type": "image"}, TEXT, image="a.png"),
    "TRL's without a mark": marked("What?", images=["a.png"]),
    "TRL's prompt": {
        "prompt": [said("user", [{"type": "image"}, TEXT])],
        "completion": [ANSWER],
        "images": ["a.png"],
    },
    "TRL's, filled in": chat({"type": "image", "image": "a.png"}, TEXT, images=["a.png"]),
    "null padding": chat(
        {"type": "image", "text": None, "index": 0, "image_url": {"url": None}},
        TEXT | {"index": None, "image_url": {"url": None}},
        images=[{"bytes": None, "path": "a.png"}],
    ),
    "OpenAI": chat({"type": "image_url", "image_url": {"url": A_URL, "detail": "low"}}, TEXT),
    "Responses": {
        "input": [
            said("user", [{"type": "input_image", "image_url": A_URL, "detail": "auto"}, TEXT]),
            ANSWER,
        ]
    },
    "Anthropic": chat(
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": A64}},
        TEXT,
    ),
    "Bedrock": chat({"image": {"format": "png", "source": {"bytes": A64}}}, {"text": "What?"}),
    **{
        f"Gemini's {name}": {
            "contents": [
                {
                    "role": "user",
                    "parts": [{name: {kind: "image/png", "data": A64}}, {"text": "What?"}],
                },
                {"role": "model", "parts": [{"text": "Dots"}]},
            ]
        }
        for name, kind in (("inline_data", "mime_type"), ("inlineData", "mimeType"))
    },
    "Ollama": {"messages": [said("user", "What?", images=[A64]), ANSWER]},
    "LLaVA": {
        "id": "7",
        "image": "a.png",
        "conversations": [
            {"from": "human", "value": "<image>\nWhat?"},
            {"from": "gpt", "value": "Dots"},
        ],
    },
    "LLaMA-Factory": {
        "instruction": "<image>What?",
        "input": "",
        "output": "Dots",
        "images": ["a.png"],
    },
}
