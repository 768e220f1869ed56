"""Answers with transformers' `generate` or its continuous batching. Arguments: JOB SIDE ROWS."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.peers.generation_job import Answers, Job, measure

_PAGE_TOKENS = 8  # only whole pages are shared
_BATCH_TOKENS = 256  # on a CPU, each of them is scored against the keys of every row


def load(job: Job) -> Any:
    """Returns the model without its own generation settings, and so without a stop token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job.model, dtype=torch.float32, attn_implementation="sdpa"
    )
    sampling = {"do_sample": True, "temperature": job.temperature, "top_k": 0}
    model.generation_config = transformers.GenerationConfig(
        num_return_sequences=job.n, **(sampling if job.temperature else {})
    )
    return model


def generate(model: Any, rows: int, job: Job) -> Answers:
    """Batches prompts of like length. `generate` runs every row until the batch's last one ends."""
    answers: Answers = [[] for _ in job.prompts]
    order = sorted(range(len(job.prompts)), key=lambda number: len(job.prompts[number]))
    size = max(rows // job.n, 1)
    for start in range(0, len(order), size):
        numbers = order[start : start + size]
        prompts = [torch.tensor(job.prompts[number]) for number in numbers]
        ids = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, padding_side="left")
        sequences = model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(job.lengths[number] for number in numbers),
        )
        for number, group in zip(numbers, sequences[:, ids.shape[1] :].split(job.n), strict=True):
            answers[number] = group[:, : job.lengths[number]].tolist()
    return answers


@contextmanager
def started_manager(model: Any, rows: int, job: Job) -> Iterator[Any]:
    """Fits the cache to the longest rows. By default it would take most of the free memory."""
    pages = [
        math.ceil((len(prompt) + length) / _PAGE_TOKENS)
        for prompt, length in zip(job.prompts, job.lengths, strict=True)
    ]
    config = transformers.ContinuousBatchingConfig(
        page_size=_PAGE_TOKENS,
        num_blocks=sum(sorted(pages * job.n)[-rows:]),
        max_batch_tokens=_BATCH_TOKENS,
        max_requests_per_batch=rows,
        safety_margin=0.0,
    )
    with model.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        yield manager


def batch_continuously(manager: Any, job: Job) -> Answers:
    answers: Answers = [[] for _ in job.prompts]
    # In this order, as in `add_requests`, neighbours share the most.
    for number in sorted(range(len(job.prompts)), key=job.prompts.__getitem__, reverse=True):
        manager.add_request(job.prompts[number], str(number), job.lengths[number])
    for _ in range(len(job.prompts) * job.n):
        result = next(iter(manager))
        if result.error:
            sys.exit(result.error)
        answers[int(result.request_id.partition("__child")[0])].append(result.generated_tokens)
    return answers


@torch.inference_mode()
def main() -> None:
    path, side, rows = sys.argv[1:]
    job = Job.read(path)
    model = load(job)
    if side == "generate":
        measure(partial(generate, model, int(rows)), job)
    else:
        with started_manager(model, int(rows), job) as manager:
            measure(partial(batch_continuously, manager), job)


if __name__ == "__main__":
    main()
