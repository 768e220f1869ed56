"""What a run shows of its model as it goes: the held-out loss, and answers to sample prompts."""

from finetune.inference.evaluation import Scores, evaluate
from finetune.inference.generation import generate
from finetune.parallel.engine import Engine
from finetune.training.preflight import Job
from model.objective import Objective


class Evaluator:
    def __init__(self, job: Job, engine: Engine, objective: Objective) -> None:
        self.job = job
        self.engine = engine
        self.objective = objective
        self.packs = job.data.eval_packs()

    @property
    def has_work(self) -> bool:
        return bool(self.packs or self.job.prompts)

    def scores(self) -> Scores | None:
        if not self.packs:
            return None
        cutter = self.job.workload.evaluation_cutter
        scores = evaluate(self.engine, self.objective, self.packs, cutter)
        self.engine.release()
        return scores

    def answers(self) -> list[list[int]]:
        job = self.job
        if not job.prompts:
            return []
        share = job.data.config.share_prefixes
        *_, answers = generate(
            self.engine, job.prompts, job.stop_tokens, job.answer_tokens, share_prefixes=share
        )
        self.engine.release()
        return answers
