from functools import cache

import pytest

from finetune.config.parsing import config_from
from finetune.data.dataset import Dataset
from finetune.io.hub import locate
from finetune.tokenizer.opening import open_codec
from model.sample import image_ids
from tests.data.images.records import A, B, tokens, write
from tests.support import vision


@cache
def codec_of(folder):
    return open_codec(locate(str(folder)))


@pytest.fixture
def prepare(zoo, machine):
    """Prepares a source with keys under `data`. Two images lie in the folder `data`."""
    model = vision.saved(zoo, "idefics3")
    write("a.png", A)
    write("b.png", B)

    def prepare(source, config=None, strict=True, **data):
        keys = {"seq_len": 512, "no_eval": None} | (config or {})
        parsed = config_from(
            zoo.config("unused", model, data={"instruct_data": source, **data}, **keys)
        )
        prepared = Dataset.prepare(parsed, codec_of(model), strict)
        prepared.check(locate(str(model)), vision.VOCAB)
        return prepared

    return prepare


@pytest.fixture
def expected(prepare):
    """Gives the tokens of TRL's form, which tests/tokenizer compares with the stock processor."""

    def expected(*names, question="What?"):
        found = tokens(
            prepare(
                write(
                    "../trl.jsonl",
                    vision.record(question, "Dots", *[f"data/{name}" for name in names]),
                )
            )
        )
        assert len(image_ids(found[0][0])) == len(set(names))
        return found

    return expected
