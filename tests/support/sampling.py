"""Runs the sampler, and checks its answers against transformers."""

import numpy as np
import torch

from finetune.backends.cpu import CpuRuntime
from finetune.inference.sampler import Sampler, Vocabulary
from finetune.inference.sampling import Sampling
from finetune.inference.saved_model import SavedModel, load_engine
from finetune.inference.scheduler import Request

GREEDY = Sampling()


def engine_of(model, runtime=None):
    return load_engine(runtime or CpuRuntime(), SavedModel(str(model), None), torch.float32)


def completions(sampler, requests):
    """Returns the completions of all the requests, in one flat list."""
    return [each for batch in sampler.answer_all(requests) for group in batch for each in group]


def greedy_answers(engine, prompts, limit):
    sampler = Sampler(engine, GREEDY, Vocabulary(()))
    return [each.tokens for each in completions(sampler, [Request(p, limit) for p in prompts])]


def tree_of_prompts():
    """Returns prompts with prefixes at three depths, a duplicate, a long one and short ones."""
    draw = np.random.default_rng(0).integers
    stem, system, examples = draw(3, 300, 19), draw(3, 300, 9), draw(3, 300, 33)
    starts = [stem, np.r_[stem, system], np.r_[stem, system, examples], stem[:0]]
    prompts = [np.r_[starts[number % 4], draw(3, 300, 1 + 3 * number)] for number in range(9)]
    return [*(prompt.tolist() for prompt in prompts), prompts[2].tolist(), stem.tolist(), [7]]


@torch.no_grad()
def assert_as_in_transformers(model, context, completion, temperature=0):
    """Checks the log-probabilities, and at temperature 0 that each token is the likeliest."""
    ids = torch.tensor([[*context, *completion.tokens]])
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0, len(context) - 1 :].float()
    if temperature == 0:
        assert completion.tokens == logits.argmax(-1).tolist()
    log_probs = (logits / (temperature or 1)).log_softmax(-1).gather(1, ids[:, len(context) :].T)
    torch.testing.assert_close(
        torch.tensor(completion.log_probs), log_probs[:, 0], atol=1e-4, rtol=0
    )


def converse(sampler, prompts, turns, limit):
    """Pauses each row after every answer, and resumes it with a few tokens, or with none.

    Returns each completion with the tokens before it.
    """
    found = []
    with sampler.opened():
        groups = sampler.add([Request(prompt, limit, pauses=True) for prompt in prompts])
        contexts = {row: list(prompt) for (row,), prompt in zip(groups, prompts, strict=True)}
        turns_left = dict.fromkeys(contexts, turns)
        while sampler.is_busy():
            for row in sampler.advance():
                found.append((contexts[row], row.completion))
                result = list(range(10, 10 + len(contexts[row]) % 5))
                contexts[row] = [*contexts[row], *row.completion.tokens, *result]
                turns_left[row] -= 1
                if turns_left[row]:
                    sampler.resume(row, result, limit)
                else:
                    sampler.release(row)
    assert len(found) == turns * len(prompts)
    return found


def computed_tokens(sampler, monkeypatch):
    """Returns a list that gets the number of tokens in each step."""
    counts = []
    run = sampler.step.run

    def counted(cache, pieces):
        counts.append(sum(count for _, count in pieces))
        return run(cache, pieces)

    monkeypatch.setattr(sampler.step, "run", counted)
    return counts
