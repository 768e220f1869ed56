"""Samples with the same ids and different sharing keys, as two images of one size would be."""

import numpy as np
import pytest

from finetune.backends.cpu import CpuRuntime
from finetune.batching.scheduler import Scheduler
from finetune.data.encoding import INDEX, index_rows
from finetune.data.holdout import held_out
from finetune.data.sources.source import DATA_VERSION
from finetune.inference.scheduler import Limits, Request, RowScheduler
from finetune.tokenizer.conversation import Conversation, Message
from model.batch import forest
from model.kernels.cache import TreeCache
from model.sample import Sample

IDS = np.array([1, 2, 9, 9, 9, 3, 4, 5])  # the nines are an image's placeholders


def with_image(key, last_target_only=False):
    mask = np.arange(len(IDS)) >= (7 if last_target_only else 6)
    return Sample(IDS, mask, sharing_keys=np.where(IDS == 9, key, 0))


@pytest.mark.parametrize("keys, tokens", [((7, 7), 7), ((7, 8), 12), ((7, 8, 7), 12), ((0, 1), 12)])
def test_the_tree_forks_at_the_first_token_whose_key_differs(keys, tokens):
    samples = [with_image(key) for key in keys]
    batch = forest(samples, share=True)
    assert len(batch) == tokens and batch.tokens[:7].tolist() == IDS[:7].tolist()
    for size in (4, 100):  # behind a trunk, and in one micro-batch
        scheduler = Scheduler(ranks=1, size=size, room=100, keeps_trunks=True)
        assert scheduler.schedule(samples, rank=0).computed_tokens == tokens


def test_a_key_cannot_stand_for_another_id():
    plain = Sample(np.array([1, 10, 3]), np.ones(3, bool))
    keyed = Sample(np.array([1, 9, 3]), np.ones(3, bool), sharing_keys=np.array([0, 1, 0]))
    assert forest([plain, keyed], share=True).tokens.tolist() in ([1, 9, 10], [1, 10, 9])


def test_the_held_out_split_takes_them_for_different_records():
    conversation = Conversation([Message("user", "What is it?")])
    keys = [*range(1, 21), *range(1, 21)]  # each image comes twice
    rows = []
    for number, key in enumerate(keys):
        sample = with_image(key)
        rows += index_rows([[sample]], conversation, sample, file=0, line=number, record=number)
    index = np.array(rows, INDEX)
    assert len(np.unique(index["digest"])) == len(np.unique(index["prompt"])) == 20
    is_held_out = np.isin(index["digest"], held_out(index, 0.25, seed=0, version=DATA_VERSION))
    assert is_held_out.sum() == 10 and (is_held_out[:20] == is_held_out[20:]).all()


def test_prompts_share_the_cache_only_up_to_an_image_that_differs():
    scheduler = RowScheduler(TreeCache(CpuRuntime().device), Limits(4, 64, 99, False, False), True)
    ids = np.full(40, 5)
    keys = [np.r_[np.zeros(12, int), np.full(28, key)] for key in (7, 8, 7)]
    rows = [row for (row,) in scheduler.add([Request(ids, 1, sharing_keys=own) for own in keys])]
    assert [[node.end for node in row.path] for row in rows] == [
        [12, 39, 40],
        [12, 40],
        [12, 39, 40],
    ]
