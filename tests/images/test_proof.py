"""The start-up proof finds each model's rules for images, and refuses a run that breaks them."""

import numpy as np
import pytest

from finetune.errors import UserError
from finetune.weights.opening import open_base, open_vision
from model import images
from model.images import ImageRules
from tests.support import vision

slow = pytest.mark.slow


def plain_positions(tokens, end, axes, offsets_of):
    return np.zeros((axes, len(tokens)), np.int64)


def offsets_past_a_branch(tokens, end, axes, offsets_of):
    return images.position_offsets(tokens, np.full_like(end, len(end)), axes, offsets_of)


def reversed_features(tokens, features_of):
    return images.features_in(tokens, lambda image: features_of(image).flip(0))


def first_features_alone(tokens, features_of):
    def without_others(image):
        features = features_of(image).clone()
        features[:, features.shape[1] // 3 :] = 0
        return features

    return images.features_in(tokens, without_others)


OFFSETS = "model.batch.position_offsets"
FEATURES = "model.batch.features_in"
TWO_WAY = "model.images.ImageRules.is_two_way"
SABOTAGE = {
    "plain positions": ("qwen3_vl", OFFSETS, plain_positions),
    "no two-way mask": ("gemma3", TWO_WAY, lambda *_: False),
    "an extra two-way mask": ("idefics3", TWO_WAY, lambda *_: True),
    "plain positions in a hybrid": ("qwen3_5", OFFSETS, plain_positions),
    "offsets past a branch": ("qwen3_vl", OFFSETS, offsets_past_a_branch),
    "plain positions in generation": (
        "qwen3_vl",
        "model.hf.image_proof.position_offsets",
        plain_positions,
    ),
    "two ways in every layer": ("gemma4", TWO_WAY, lambda *_: True),
    "reversed features": ("mistral3", FEATURES, reversed_features),
    "nothing for the blocks": ("qwen3_vl", FEATURES, first_features_alone),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow if n > 1 else ()) for n, name in enumerate(SABOTAGE)]
)
def test_the_proof_catches(zoo, tmp_path, monkeypatch, name):
    kind, target, wrong = SABOTAGE[name]
    base = open_base(str(vision.saved(zoo, kind)), "transformers")
    monkeypatch.setenv("SHARDTUNE_CACHE", str(tmp_path))  # which has no earlier proof
    monkeypatch.setattr(target, wrong)
    with pytest.raises(UserError, match="can't take images here, since with images, logits differ"):
        _ = open_vision(base, {}).vision


@slow
@pytest.mark.parametrize(
    "kind, want",
    [
        ("mistral3", {}),
        ("qwen3_5", dict(position_axes=3)),
        ("qwen3_vl", dict(position_axes=3, feeds_blocks=True)),
        ("gemma3", dict(two_way_in_full=True, two_way_in_window=True)),
        ("gemma4", dict(two_way_in_window=True)),
    ],
)
def test_the_rules_that_it_finds(zoo, kind, want):
    rules = open_vision(open_base(str(vision.saved(zoo, kind))), {}).vision.rules
    placeholder = vision.random_model(kind).config.image_token_id
    assert rules == ImageRules(placeholder, form=rules.form, **want)


@pytest.mark.parametrize("kind", ["idefics3", pytest.param("qwen3_vl", marks=slow)])
def test_a_model_has_one_fingerprint_with_or_without_its_tower(zoo, kind):
    base = open_base(str(vision.saved(zoo, kind)), "transformers")
    with_tower = base.with_tower()
    assert len(with_tower.tensors) > len(base.tensors)
    assert with_tower.fingerprint == base.fingerprint
