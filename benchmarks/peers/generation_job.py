"""What each side of benchmarks.generation is asked, and how it is timed."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

Answers = list[list[list[int]]]  # the tokens of each answer to each prompt


@dataclass(frozen=True)
class Job:
    model: str
    prompts: list[list[int]]
    lengths: list[int]  # of each prompt's answers, which no stop token ends
    temperature: float = 0.0  # greedy
    n: int = 1  # answers to each prompt

    @staticmethod
    def read(path: str | Path) -> "Job":
        return Job(**json.loads(Path(path).read_text()))

    def warm_up(self) -> "Job":
        """Returns a short job, whose prompts leave nothing that this one could reuse."""
        prompts = [prompt[:-17:-1] for prompt in self.prompts[:2]]
        return replace(self, prompts=prompts, lengths=[4] * len(prompts))


def measure(answer: Callable[[Job], Answers], job: Job) -> None:
    """Reports the job's time after a warm-up, its answers, and the process's peak meanwhile."""
    answer(job.warm_up())
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    start = time.perf_counter()
    answers = answer(job)
    seconds = time.perf_counter() - start
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
    print("figures:", json.dumps({"seconds": seconds, "peak": peak, "answers": answers}))
