"""The expert axis and resharded adapters against one process, in every gradient."""

import copy
import math
from dataclasses import dataclass, field, replace

import pytest
import torch

from finetune.backends.cpu import CPU
from finetune.backends.neuron import NEURON
from finetune.backends.xla import XLA
from finetune.config.parsing import config_from
from finetune.errors import UserError
from finetune.inference.sampler_memory import Budget
from finetune.parallel.layout import Layout
from finetune.planning.validation import refuse_what_cannot_run
from finetune.weights.opening import open_base
from tests.support import image_runs, pairs, rollouts, stock, tiny, vision
from tests.support.launch import assert_same_run, facts, gradients, metric, run_cases
from tests.support.serving import extended
from tests.support.steps import worst_error

EXPERTS = 8
# By kind, what gives a tiny model so many experts in at least two blocks.
MODELS = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_5_moe": {
        "text_config": stock.MODELS["qwen3_5_moe"][1]["text_config"] | {"num_experts": EXPERTS}
    },
    "gpt_oss": {"num_local_experts": EXPERTS},
    "deepseek_v3": {"n_routed_experts": EXPERTS, "num_hidden_layers": 3},
    "gemma4-moe": {
        "num_experts": EXPERTS,
        "num_hidden_layers": 2,
        "layer_types": [stock.S, stock.A],
    },
}


@torch.no_grad()
def skewed(zoo, kind):
    """Saves a model whose first router skips half the experts, and whose last skips one."""
    folder = zoo.root / f"skewed-{kind}"
    if folder.exists():
        return folder
    model = (tiny if kind in tiny.FAMILIES else stock).random_model(kind, **MODELS[kind])
    tensors = model.state_dict()
    first, *_, last = (name for name, each in tensors.items() if each.shape == (EXPERTS, 64))
    for router, idle in ((first, slice(4, None)), (last, 4)):
        rows = tensors[router]
        rows[2:4] = -rows[:2]  # so two of the first four logits are positive
        rows[idle] = 0
        for name, each in tensors.items():
            if name.startswith(router.removesuffix("weight")) and name.endswith("bias"):
                each.zero_()
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def seeing_experts(zoo):
    folder = zoo.root / "seeing-experts"
    if not folder.exists():
        config = copy.deepcopy(vision.FAMILIES["qwen3_vl"]["config"])
        config["text_config"] |= dict(stock.ROUTED, num_experts=4)
        model = "Qwen3VLMoeForConditionalGeneration"
        vision.write_model(folder, "qwen3_vl", torch.float32, model=model, config=config)
    return folder


@dataclass(frozen=True)
class Case:
    ranks: int
    parallel: dict
    model: str = "mixtral"
    keys: dict = field(default_factory=dict)  # of both runs
    own: dict = field(default_factory=dict)  # of the parallel run alone
    objective: str = "sft"
    teacher: str | None = None


TWO, FOUR = {"expert": 2}, {"expert": 4}
RESHARD, ADAPTERS = {"reshard": True}, {"reshard_adapters": True}
BESIDE_FSDP, REPLICATED = TWO | RESHARD, TWO | {"replicate": 2}
STOCK = {"backbone": "transformers"}
FULL = {"lora__enable": False, "optim__lr": 3e-4}
ONLY_EXPERTS = {"lora__targets": ["w1", "w2", "w3"]}
ONLY_ATTENTION = {"lora__targets": ["wq", "wv"]}
KEPT = {"checkpoint": False}
MEMORY = {"watch_memory": True}
DROPOUT = {"lora__dropout": 0.3}
TOWER = {"lora__vision": True}
KL = {"objective__beta": 0.3}
NO_ROOM = {"free_bytes": 600_000}  # few rows fit in the sampler's cache
# Some ranks have no answer to sample, and step 2 has nothing to train on.
SPARSE = {
    "records_per_step": 1,
    "objective__group_size": 2,
    "objective__rewards": rollouts.functions("flat_in_step_2", "checksum"),
    "objective__reward_weights": [],
}

FAMILIES = {}
for kind in MODELS:
    FAMILIES[f"{kind}-2"] = Case(2, TWO, kind)
    FAMILIES[f"{kind}-4"] = Case(4, FOUR, kind, own=MEMORY)
    FAMILIES[f"{kind}-fsdp"] = Case(4, BESIDE_FSDP, kind)
    FAMILIES[f"{kind}-replicate"] = Case(4, REPLICATED, kind, own=KEPT)
FEATURES = {
    "transformers": Case(2, TWO | RESHARD, keys=STOCK, own=KEPT),
    "context": Case(2, TWO | {"context": 2}),
    "context-4": Case(4, FOUR | {"context": 2}),
    "context-fsdp": Case(4, BESIDE_FSDP | {"context": 4}, own=KEPT),
    "kept-gathered": Case(4, TWO | {"reshard": False}),
    "nf4": Case(4, BESIDE_FSDP, keys={"quantize": "nf4"}),
    "int8-dora": Case(2, TWO, keys={"quantize": "int8", "lora__dora": True}),
    "fp8": Case(2, TWO, "gpt_oss", {"quantize": "fp8"}),
    "full": Case(2, TWO, "gpt_oss", FULL),
    "full-fsdp": Case(4, BESIDE_FSDP, "gpt_oss", FULL),
    "full-kept-gathered": Case(4, TWO | {"reshard": False}, keys=FULL),
    "full-replicate": Case(4, REPLICATED, keys=FULL),
    "embeddings": Case(2, TWO | ADAPTERS, keys={"lora__train_embeddings": True}),
    "new-rows": Case(2, TWO, "extended", {"lora__train_embeddings": "new"}),
    "only-experts": Case(4, BESIDE_FSDP, keys=ONLY_EXPERTS),
    "only-experts-resharded": Case(2, TWO | ADAPTERS, "deepseek_v3", ONLY_EXPERTS, KEPT),
    "only-attention": Case(2, TWO | RESHARD | ADAPTERS, "qwen3_5_moe", ONLY_ATTENTION),
    "shared-keys": Case(2, ADAPTERS | RESHARD, "gemma4"),
    "compiled": Case(2, TWO | ADAPTERS, own={"compile": True}),
}
RESHARDED = {
    "adapters": Case(2, ADAPTERS | RESHARD, own=MEMORY),
    "adapters-kept-gathered": Case(2, ADAPTERS | {"reshard": False}, "gpt_oss", own=MEMORY),
    "adapters-expert": Case(2, ADAPTERS | TWO, own=MEMORY | KEPT),
    "adapters-expert-fsdp": Case(4, ADAPTERS | BESIDE_FSDP, own=MEMORY),
    "adapters-replicate": Case(4, ADAPTERS | {"replicate": 2}, own=MEMORY | KEPT),
    "adapters-tensor": Case(4, ADAPTERS | {"tensor": 2}, own=MEMORY),
}
WITH_IMAGES = {  # only one rank has an image
    "images": Case(2, TWO, "seeing", objective="images"),
    "tower": Case(4, BESIDE_FSDP, "seeing", TOWER, objective="images"),
    "tower-resharded": Case(
        4, BESIDE_FSDP | ADAPTERS, "seeing", TOWER, {"checkpoint": True}, "images"
    ),
    "tower-only-experts": Case(2, TWO, "seeing", TOWER | ONLY_EXPERTS, objective="images"),
}
OBJECTIVES = {
    "dpo": Case(2, TWO | ADAPTERS, objective="dpo"),
    "dpo-fsdp": Case(4, BESIDE_FSDP, objective="dpo"),
    "orpo": Case(2, TWO, "gpt_oss", objective="orpo"),
    "simpo": Case(2, TWO, objective="simpo"),
    "dense-teacher": Case(2, TWO, objective="distill"),
    "expert-teacher": Case(2, TWO, objective="distill", teacher="gpt_oss"),
    "expert-teacher-fsdp": Case(4, BESIDE_FSDP, objective="distill", teacher="gpt_oss"),
}
SAMPLING = {
    "on-policy": Case(2, TWO, "qwen3-moe", objective="on-policy", teacher="mixtral"),
    "grpo": Case(2, TWO | ADAPTERS, "gpt_oss", KL, objective="grpo"),
    "tools": Case(2, TWO, "qwen3-moe", KL | {"tools": True}, objective="grpo"),
    "grpo-sparse": Case(4, BESIDE_FSDP, "qwen3_5_moe", SPARSE, NO_ROOM, "grpo"),
    "grpo-adapters": Case(2, ADAPTERS | {"reshard": False}, "gpt_oss", KL, objective="grpo"),
    "grpo-adapters-no-room": Case(2, ADAPTERS | RESHARD, "gpt_oss", KL, NO_ROOM, "grpo"),
}
ROUNDED = {
    "bfloat16": Case(2, TWO, keys={"dtype": "bfloat16"}),
    "float16": Case(2, TWO | ADAPTERS, "gpt_oss", {"dtype": "float16"}),
    "bfloat16-full": Case(2, TWO, "gpt_oss", FULL | {"dtype": "bfloat16"}),
}
EXACT = FAMILIES | FEATURES | RESHARDED | WITH_IMAGES | OBJECTIVES
CASES = EXACT | SAMPLING | ROUNDED
CASES["fsdp-alone"] = Case(4, RESHARD, own=MEMORY)
CASES["dropout"] = Case(2, TWO, own=DROPOUT)
CASES["dropout-kept"] = Case(2, TWO, own=DROPOUT | KEPT)
# `make test` runs these, and `make test-slow` the rest.
QUICK = {
    *("mixtral-4", "gpt_oss-fsdp", "adapters-expert-fsdp", "tower", "fsdp-alone"),
    *("qwen3_5_moe-2", "deepseek_v3-2", "gemma4-moe-2", "tower-only-experts", "full"),
    *("adapters", "dpo", "expert-teacher", "tools"),
}
assert CASES.keys() >= QUICK


def cases(names):
    """Parametrizes a test by one case, or by a tuple of them."""
    marked = []
    for each in names:
        needed = [each] if isinstance(each, str) else each
        marks = () if QUICK.issuperset(needed) else pytest.mark.slow
        marked.append(pytest.param(each, marks=marks, id="+".join(needed)))
    return pytest.mark.parametrize("name", marked)


class Runs:
    """The selected cases with the same number of ranks share a launch."""

    def __init__(self, zoo, root, selected):
        self.zoo, self.root, self.selected = zoo, root, selected
        self.launched = set()
        self.singles = {}
        # Most share prefixes. A long one fills a rank by itself, and the last step has one record.
        long = [tiny.chat(word, f"{word} " * 70) for word in ("lamp", "stone")]
        self.data = tiny.write_jsonl(root / "chats.jsonl", tiny.branching_chats(9) + long)

    def model(self, kind):
        if kind != "extended":
            return skewed(self.zoo, kind) if kind in MODELS else stock.saved(self.zoo, kind)
        if not (self.root / kind).exists():
            extended(skewed(self.zoo, "mixtral"), self.root / kind, ["green lamp", "north window"])
        return self.root / kind

    def config(self, folder, case, **keys):
        zoo = self.zoo
        # With an epsilon of 1e-8, Adam would make a step of a rounding error's sign.
        keys = {"epsilon": 1e-5} | case.keys | keys
        if case.objective == "images":
            path = image_runs.records_file(zoo)
            with_image, *_, without = image_runs.records_in(path)
            data = path.with_name("one-image.jsonl")
            tiny.write_jsonl(data, [with_image, without])
            return image_runs.image_config(
                zoo, folder, data=data, model=seeing_experts(zoo), **keys
            )
        teacher = case.teacher and skewed(zoo, case.teacher)
        if case.objective == "on-policy":
            model = rollouts.talker(zoo, case.model)
            teacher = rollouts.with_our_tokenizer(zoo, teacher)
            return rollouts.on_policy_config(zoo, folder, model, teacher, **keys)
        if case.objective == "grpo":
            return rollouts.grpo_config(zoo, folder, rollouts.talker(zoo, case.model), **keys)
        model = self.model(case.model)
        if case.objective == "distill":
            keys |= dict(max_steps=2, objective__temperature=0.7)
            return pairs.distill_config(zoo, folder, model, teacher, **keys)
        if case.objective != "sft":
            return pairs.pair_config(zoo, folder, model, case.objective, max_steps=2, **keys)
        keys |= dict(data__instruct_data=self.data, num_epochs=1, records_per_step=5)
        keys |= dict(sample_prompts=["green lamp", "slow"], sample_max_tokens=3)
        return zoo.config(folder, model, **keys)

    def parallel(self, name):
        ranks = CASES[name].ranks
        if ranks not in self.launched:
            self.launched.add(ranks)
            chosen = {each: CASES[each] for each in self.selected if CASES[each].ranks == ranks}
            configs = [
                self.config(
                    self.root / each, case, parallel=case.parallel, pass_size=24, **case.own
                )
                for each, case in chosen.items()
            ]
            run_cases(ranks, configs)
        return self.root / name

    def single(self, name):
        case = replace(CASES[name], ranks=1, parallel={}, own={})
        if repr(case) not in self.singles:
            folder = self.singles[repr(case)] = self.root / f"single-{name}"
            run_cases(1, [self.config(folder, case, share_prefixes=False, **KEPT, **MEMORY)])
        return self.singles[repr(case)]


@pytest.fixture(scope="module")
def runs(zoo, tmp_path_factory, request):
    selected = {}
    for item in request.session.items:
        if item.module is request.module and "runs" in item.fixturenames:
            names = item.callspec.params["name"]
            selected |= dict.fromkeys([names] if isinstance(names, str) else names)
    return Runs(zoo, tmp_path_factory.mktemp("experts"), selected)


def of_every_rank(runs, name, key):
    return [facts(runs.parallel(name), rank)[key] for rank in range(CASES[name].ranks)]


@cases(EXACT)
def test_matches_one_process(runs, name):
    got = runs.parallel(name)
    assert_same_run(got, runs.single(name))
    if name == "new-rows":
        assert any("rows" in key and each.any() for key, each in gradients(got).items())


@cases(FAMILIES)
def test_those_runs_had_skewed_routing_unequal_ranks_and_trunks(runs, name):
    by_rank = of_every_rank(runs, name, "arriving_rows")
    assert all(any(map(any, calls)) for calls in by_rank)
    first_and_last = list(zip(by_rank[0], by_rank[-1], strict=True))
    assert any(sum(first) > 20 and not any(last) for first, last in first_and_last)
    assert any(0 in rows and any(rows) for calls in by_rank for rows in calls)

    with_data = list(zip(*of_every_rank(runs, name, "with_data"), strict=True))
    assert 0 in with_data[-1]
    assert any(len(set(counts) - {0}) > 1 for counts in with_data)
    assert len(set(map(tuple, of_every_rank(runs, name, "passes")))) == 1
    assert any(map(any, of_every_rank(runs, name, "trunks")))
    assert metric(runs.parallel(name), "answer", "samples")


@cases(["compiled"])
def test_the_warm_up_sends_no_rank_more_than_its_share_of_full_micro_batches(runs, name):
    calls = [rows for rank in of_every_rank(runs, name, "warm_up_rows") for rows in rank]
    tokens, chosen = 96, 2
    assert 0 < max(map(sum, calls)) <= tokens * chosen


@cases(SAMPLING)
def test_samples_and_learns_as_one_process_does(runs, name):
    got = runs.parallel(name)
    rollouts.assert_same_rollout_run(got, runs.single(name))
    keys = CASES[name].keys
    if "tools" in keys:
        assert min(metric(got, "tool_calls")) > 0
    if "objective__beta" in keys:
        first, *later = metric(got, "kl")
        assert abs(first) < 1e-6 and min(later) > 1e-4
    if keys == SPARSE:
        assert metric(got, "flat_group_share") == [0, 1, 0]


@cases(ROUNDED)
def test_sixteen_bits_differ_from_one_process_by_rounding(runs, name):
    got, want = runs.parallel(name), runs.single(name)
    for key in ("loss", "grad_norm"):
        assert metric(got, key) == pytest.approx(metric(want, key), rel=0.02)
    ours, theirs = gradients(got), gradients(want)
    first_step = [key for key, each in theirs.items() if key.startswith("1/") and each.any()]
    assert worst_error(*({key: side[key] for key in first_step} for side in (ours, theirs))) < 0.1


@cases([("dropout", "dropout-kept")])
def test_recomputed_experts_drop_the_same_inputs(runs, name):
    recomputed, kept = map(runs.parallel, name)
    assert_same_run(recomputed, kept)
    plain = runs.single(name[0])
    assert not math.isclose(*(metric(each, "grad_norm")[0] for each in (kept, plain)), rel_tol=1e-3)


@cases([f"{kind}-4" for kind in MODELS])
def test_each_of_four_ranks_holds_a_quarter_of_the_experts(runs, name):
    whole = facts(runs.single(name), 0)["expert_bytes"]
    assert whole.keys() == {"frozen", "trained", "gradients", "adam"}
    for held in of_every_rank(runs, name, "expert_bytes"):
        assert held == pytest.approx({kind: size / 4 for kind, size in whole.items()}, rel=0.1)


@cases(["fsdp-alone"])
def test_those_measures_see_what_fsdp_gathers(runs, name):
    whole = facts(runs.single(name), 0)["expert_bytes"]
    for held in of_every_rank(runs, name, "expert_bytes"):
        assert held["frozen"] >= 0.75 * whole["frozen"]  # its shards, and one block of the two
        assert held["trained"] > whole["trained"] and held["gradients"] >= whole["gradients"]
    assert of_every_rank(runs, name, "gathered") == [2] * 4


@cases(RESHARDED)
def test_resharded_adapters_are_whole_for_one_block_at_a_time(runs, name):
    assert of_every_rank(runs, name, "gathered") == [1] * CASES[name].ranks


def test_a_sampler_budgets_only_for_weights_that_it_will_hold():
    def budget(free, expert=1, keep_gathered=False, reshards_adapters=True):
        options = dict(keep_gathered=keep_gathered, reshards_adapters=reshards_adapters)
        layout = Layout(4, expert=expert)
        return Budget.in_layout(free, 1000, 100, layout, has_same_rows=False, **options)

    assert budget(free=10_000).gathers and not budget(free=10_000, expert=4).gathers
    assert budget(free=300, keep_gathered=True).gathers and not budget(free=300).gathers
    for tight in (budget(free=30), budget(free=30, expert=4, reshards_adapters=False)):
        assert tight.weights == 0 < tight.rest


@pytest.mark.parametrize(
    "model, world, keys, backend, message",
    [
        ("mixtral", 4, {"parallel__tensor": 2}, CPU, "expert does not work with parallel.tensor"),
        ("mixtral", 4, {"parallel__pipeline": 2}, CPU, "does not work with parallel.pipeline"),
        ("mixtral", 2, {"static_shapes": True}, CPU, "expert does not work with static_shapes"),
        ("mixtral", 3, {"parallel__expert": 3}, CPU, "parallel.expert must divide the 4 experts"),
        ("mixtral", 3, {}, CPU, "does not divide 3 ranks"),
        ("llama", 2, {}, CPU, "this model has no parallel.expert"),
        ("mixtral", 2, {}, XLA, "device: xla has no parallel.expert"),
        ("mixtral", 2, {}, NEURON, "device: neuron has no parallel.expert"),
        ("mixtral", 2, {"parallel": ADAPTERS}, XLA, "xla has no parallel.reshard_adapters"),
        (
            "mixtral",
            4,
            {"parallel": ADAPTERS | {"pipeline": 2}, "num_microbatches": 2},
            CPU,
            "parallel.reshard_adapters does not work with parallel.pipeline",
        ),
        pytest.param("llama4", 2, {}, CPU, "has no parallel.expert", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_run_is_refused_by_name(zoo, model, world, keys, backend, message):
    folder = zoo.hf(model) if model in tiny.FAMILIES else stock.saved(zoo, model)
    config = config_from(zoo.config("unused", folder, **{"parallel": dict(TWO)} | keys))
    backbone = open_base(str(folder), "auto").backbone
    with pytest.raises(UserError, match=message):
        refuse_what_cannot_run(config, Layout.of(config, world), backbone, backend)
