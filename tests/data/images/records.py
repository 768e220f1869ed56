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
