"""The draw of a token under each option, against the distribution that transformers gives."""

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from finetune.errors import UserError
from finetune.inference.sampling import Sampling, choose, noise_key

DRAWS = 12000
VOCABULARY = 700  # in three blocks, of which the last is not full
LOGITS = torch.randn(1, VOCABULARY + 20, generator=torch.Generator().manual_seed(0)) * 2
LOGITS[0, -3] = 9  # a row that only pads the head is the likeliest


def drawn(sampling, keys, logits=LOGITS):
    results = choose(logits.repeat(len(keys), 1), torch.tensor(keys), sampling, VOCABULARY)
    return results[:, 0].long(), results[:, 1]


def their_probabilities(sampling):
    logits = LOGITS[:, :VOCABULARY] / sampling.temperature
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    if sampling.min_p:
        logits = MinPLogitsWarper(sampling.min_p)(None, logits)
    return logits.softmax(-1)[0]


def chi_square_score(tokens, probabilities):
    """Returns Pearson's statistic in standard deviations above its mean. Rare tokens are pooled."""
    expected = probabilities * len(tokens)
    counts = tokens.bincount(minlength=VOCABULARY)
    is_common = expected >= 5
    cells = [(counts[is_common], expected[is_common])]
    if expected[~is_common].sum() > 0:
        cells.append((counts[~is_common].sum()[None], expected[~is_common].sum()[None]))
    counts, expected = map(torch.cat, zip(*cells, strict=True))
    freedom = len(counts) - 1
    return (((counts - expected) ** 2 / expected).sum() - freedom) / (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6},
        {"temperature": 1.7},
        {"temperature": 1.0, "top_k": 12},
        {"temperature": 1.0, "top_k": 10**6},
        {"temperature": 1.3, "top_p": 0.7},
        {"temperature": 1.0, "min_p": 0.05},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_tokens_have_the_distribution_of_transformers(options):
    sampling = Sampling(1, **options)
    keys = [noise_key(seed, position) for seed in range(100) for position in range(DRAWS // 100)]
    tokens, log_probs = drawn(sampling, keys)
    probabilities = their_probabilities(sampling)
    assert (probabilities[tokens] > 0).all()
    assert chi_square_score(tokens, probabilities) < 3.5
    assert chi_square_score(tokens, (1.2 * probabilities.log()).softmax(0)) > 3.5, "it can fail"
    before_filters = (LOGITS[0] / sampling.temperature).log_softmax(0)
    torch.testing.assert_close(log_probs, before_filters[tokens])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1e-300},
        {"temperature": 1.0, "top_p": 1e-12},
        {"temperature": 1.0, "top_k": 1},
        {"temperature": 1.0, "min_p": 1.0},
    ],
    ids=str,
)
def test_each_options_extreme_is_greedy(options):
    tokens, _ = drawn(Sampling(1, **options), list(range(50)))
    assert set(tokens.tolist()) == {LOGITS[0, :VOCABULARY].argmax().item()}


def test_rounding_rarely_changes_a_draw():
    keys = [noise_key(7, position) for position in range(2000)]
    flat = LOGITS / 10
    first, _ = drawn(Sampling(1, 1.0), keys, flat)
    second, _ = drawn(Sampling(1, 1.0), keys, flat + 1e-3 * torch.linspace(-1, 1, flat.shape[1]))
    assert (first != second).float().mean() < 0.005


@pytest.mark.parametrize(
    "options, message",
    [
        ({"max_tokens": 0}, "max_tokens should be a whole number from 1, not 0"),
        ({"top_k": 0.9}, "top_k should be a whole number"),
        ({"temperature": float("nan")}, "temperature should be at least 0, not nan"),
        ({"min_p": 5}, "min_p should be from 0 to 1"),
        ({"stop": ("",)}, "stop should be texts that are not empty"),
        ({"n": 10**9}, "n should be at most 1,024"),
        ({"n": 2, "temperature": 0}, "every answer is the same"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(UserError, match=message):
        Sampling(**{"max_tokens": 8, "temperature": 1.0} | options)
