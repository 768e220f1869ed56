"""Samples with the same ids and different sharing keys, as two images of one size would be."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from finetune.backends.cpu import CpuRuntime
from finetune.batching.scheduler import Scheduler
from finetune.data.encoding import INDEX, index_rows
from finetune.data.holdout import held_out
from finetune.data.sources.source import DATA_VERSION
from finetune.tokenizer.conversation import Conversation, Message
from model.batch import forest
from model.kernels.cache import DecodeCache, PrefillCache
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


def test_each_answer_attends_to_its_own_image_in_the_kv_cache():
    tree = forest([with_image(key, last_target_only=True) for key in (7, 8)], share=True)
    # The two prompts have the same keys and values for their first two tokens alone.
    by_prompt = torch.randn(2, 2, 7, 1, 4)  # keys and values, prompt, token, head, width
    by_prompt[:, 1, :2] = by_prompt[:, 0, :2]
    in_order = tree.target_sample.tolist()
    k, v = torch.cat([by_prompt[:, in_order[0]], by_prompt[:, in_order[1], 2:]], 1)
    prefill = PrefillCache(tree, CpuRuntime().device)
    prefill.admit(0, len(tree))
    prefill.attend(0, None)(k, k, v, 0.5, None)

    cache = DecodeCache(prefill, 1)
    cache.admit([5, 5])
    q, k, v = torch.randn(3, 1, 1, 4).expand(3, 2, 1, 4)  # the same token after both
    got = cache.attend(0, None)(q, k, v, 0.5, None)
    keys, values = torch.cat([by_prompt, torch.stack([k, v])[:, :, None]], 2).transpose(2, 3)
    want = F.scaled_dot_product_attention(q[:, :, None], keys, values, scale=0.5)[:, :, 0]
    torch.testing.assert_close(got, want)
    assert (got[0] - got[1]).abs().max() > 0.1
