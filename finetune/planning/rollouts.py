"""Plans the sampling of a run that trains on its own answers: how many fit, and in what memory."""

import math
from dataclasses import dataclass, replace

from finetune.backends.runtime import GIB
from finetune.config.schema import Config
from finetune.inference.sampler_memory import Budget, Division, bytes_of_a_slot, divided
from finetune.inference.sampling import Sampling
from finetune.planning.plan import Plan
from model.kernels.cache import GROWTH, LEVELS, PAGE

# An evaluation samples as many answers as this many steps do, and no fewer than so many.
_STEPS_OF_ANSWERS = 2
_FEWEST_ANSWERS = 200
_FEWEST_FOR_A_TEACHER = 32  # since a KL varies far less than a reward


def answers_to_evaluate(config: Config) -> int:
    """Returns how many answers an evaluation samples, if there are enough held-out prompts."""
    in_a_step = (config.records_per_step or 1) * config.objective.group_size
    fewest = _FEWEST_FOR_A_TEACHER if config.objective.teacher else _FEWEST_ANSWERS
    return max(_STEPS_OF_ANSWERS * in_a_step, fewest)


def _runs_apart(plan: Plan) -> bool:
    """Says whether each rank has answers of its own."""
    return plan.layout.data == plan.layout.world and not plan.static_shapes


def _budget(plan: Plan, capacity: float) -> Budget:
    return Budget.in_layout(
        plan.free_between_steps(capacity),
        *plan.weight_bytes(),
        plan.layout,
        keep_gathered=plan.keep_gathered,
        reshards_adapters=plan.reshards_adapters,
        has_same_rows=not _runs_apart(plan),
    )


def samples_locally(plan: Plan, capacity: float) -> bool:
    """Says whether each rank holds all the weights while it samples, and needs no collective."""
    return _runs_apart(plan) and (plan.holds_all_weights or _budget(plan, capacity).gathers)


@dataclass(frozen=True)
class Rollouts:
    """One rank's share of the sampling."""

    ranks: int  # that each have answers of their own
    answers: int  # in a step
    evaluated: int  # the answers in an evaluation
    evaluated_group: int  # those of them to one prompt
    group_size: int
    max_tokens: int
    prompt: int  # the tokens of the longest
    pauses: bool  # for tools
    budget: Budget
    division: Division
    page_bytes: int
    state_bytes: int
    is_local: bool  # it holds all the weights meanwhile, and decodes without a collective
    splits_experts: bool

    @staticmethod
    def of(config: Config, plan: Plan, capacity: float, prompt: int, held_out: int) -> "Rollouts":
        """`held_out` counts the held-out prompts."""
        objective, layout = config.objective, plan.layout
        ranks = layout.world if _runs_apart(plan) else 1
        budget = _budget(plan, capacity)
        pages = [round(PAGE * each) for each in plan.kv_bytes()]
        states = list(map(round, plan.state_bytes()))
        page_bytes, state_bytes = bytes_of_a_slot(pages), bytes_of_a_slot(states)
        division = divided(
            budget.rest,
            plan.blueprint,
            Sampling(temperature=objective.temperature),
            plan.backend.full_speed,
            layout.token_ranks,
            page_bytes,
            state_bytes,
            max(states, default=0),
        )
        evaluated = min(answers_to_evaluate(config), held_out * objective.group_size)
        return Rollouts(
            ranks=ranks,
            answers=math.ceil((config.records_per_step or 1) * objective.group_size / ranks),
            evaluated=math.ceil(evaluated / ranks) if config.evaluates else 0,
            evaluated_group=max(evaluated // max(held_out, 1), 1),
            group_size=objective.group_size,
            max_tokens=objective.max_tokens,
            prompt=prompt,
            pauses=objective.has_tools,
            budget=budget,
            division=division,
            page_bytes=page_bytes,
            state_bytes=state_bytes,
            is_local=samples_locally(plan, capacity),
            splits_experts=layout.expert > 1,
        )

    def _slots_per_row(self, length: float) -> tuple[float, float]:
        """Returns the pages and the states of an answer, with its share of its prompt's."""
        pages = math.ceil(length / PAGE) + math.ceil(self.prompt / PAGE) / self.group_size
        return pages, 1 + self.pauses + 1 / self.group_size  # one that may pause has a snapshot

    def at_once(self, answers: int, length: float) -> int:
        """Returns how many of so many answers run together, if each has `length` tokens."""
        pages, states = self._slots_per_row(length)
        limits = self.division.rows, self.division.pages / pages, self.division.states / states
        return max(int(min(answers, *limits)), 1)

    @property
    def cache_bytes(self) -> float:
        """The most that the cache holds, when every answer has max_tokens."""
        # Rows that wait for a tool keep their room, and so may outnumber those that run.
        rows = max(self.answers, self.evaluated)
        if not self.pauses:
            rows = min(rows, self.division.rows)
        pages, states = self._slots_per_row(self.max_tokens)
        if self.evaluated:  # where fewer answers share a prompt
            pages += math.ceil(self.prompt / PAGE) * (
                1 / self.evaluated_group - 1 / self.group_size
            )
        alone = math.ceil((self.prompt + self.max_tokens) / PAGE)  # which may exceed the budget
        pages = max(min(GROWTH * (rows * pages + LEVELS), self.division.pages), alone)
        states = max(min(GROWTH * (rows * states + LEVELS), self.division.states), LEVELS)
        return pages * self.page_bytes + states * self.state_bytes

    def added_to(self, plan: Plan, capacity: float) -> Plan:
        """Returns the plan with the sampler's weights, its cache and a step's temporaries."""
        division = self.division
        answers = max(self.answers, self.evaluated)
        temporaries = min(answers, division.rows) * division.row_bytes
        temporaries += min(answers * self.prompt, division.tokens) * division.token_bytes
        wanted = self.budget.weights + self.cache_bytes + temporaries
        if wanted > plan.free_between_steps(capacity):  # then it runs one answer at a time
            return plan
        return replace(plan, sampler=max(wanted, plan.sampler))

    def summary(self) -> str:
        at_once = self.at_once(self.answers, self.max_tokens)
        text = (
            f"A rank samples {self.answers:,} answer(s) a step, of up to {self.max_tokens:,} "
            f"tokens. At that length they run {at_once:,} at a time, and the KV cache takes up to "
            f"{self.cache_bytes / GIB:.3g} GiB."
        )
        if self.splits_experts:
            text += " Every token travels to its experts' ranks, so the ranks decode in lockstep."
        elif self.ranks > 1 and not self.is_local:
            text += (
                " Every token gathers the sharded weights, which is slow. With quantize or "
                "parallel.replicate, each rank may have room to hold them."
            )
        return text
