"""Runs that sample, in every layout: the same answers and gradients as in one process."""

import pytest

from tests.support.launch import facts, gradients, metric, run_cases
from tests.support.rollouts import (
    assert_same_rollout_run,
    functions,
    grpo_config,
    on_policy_config,
    talker,
)
from tests.support.serving import extended

KL = {"objective__beta": 0.3}
TOOLS = KL | {"tools": True}
DISTILL = {"distils": True}
FULL = {"lora__enable": False, "optim__lr": 3e-4}
# Rank 2 has no answer to sample, and step 2 nothing to train on.
SPARSE = {
    "records_per_step": 1,
    "objective__group_size": 2,
    "objective__rewards": functions("flat_in_step_2", "checksum"),
    "objective__reward_weights": [],
}
# The weights then stay sharded while it samples, and few rows fit in the cache.
NO_ROOM = {"free_bytes": 600_000}
RESHARD = {"reshard": True}
# name: ranks, parallel keys, keys of both runs, keys of the parallel run alone
CASES = {
    "three-tools-kl": (3, {}, TOOLS, {}),
    "three-sparse": (3, RESHARD, SPARSE | {"no_eval": True}, {}),
    "three-no-room": (3, RESHARD, TOOLS, NO_ROOM),
    "three-sparse-no-room": (3, RESHARD, SPARSE, NO_ROOM),
    "three-hybrid": (3, RESHARD, TOOLS | {"model": "qwen3_5"}, {"pass_size": 24}),
    "three-hybrid-sparse": (3, {}, SPARSE | {"model": "qwen3_5"}, {}),
    "three-distill": (3, {}, DISTILL, {}),
    "reshard": (2, RESHARD, TOOLS, {"checkpoint": True, "pass_size": 24}),
    "kept-gathered": (2, {"reshard": False}, KL | {"metrics": functions("id_sum")}, {}),
    "replicate": (2, {"replicate": 2}, TOOLS, {}),
    "tensor": (2, {"tensor": 2}, TOOLS, {"pass_size": 24}),
    "tensor-capped": (2, {"tensor": 2}, {"model": "gemma2"}, {}),
    "pipeline": (2, {"pipeline": 2}, TOOLS, {}),
    "pipeline-sparse": (2, {"pipeline": 2}, SPARSE, {}),
    "context": (2, {"context": 2}, TOOLS, {"pass_size": 24}),
    "context-sparse": (2, {"context": 2}, SPARSE, {}),
    "context-static": (2, {"context": 2}, KL, {"static_shapes": True}),
    "static": (2, {}, TOOLS, {"static_shapes": True}),
    "experts": (2, RESHARD, KL | {"model": "qwen3-moe"}, {}),
    "transformers": (2, {}, KL | {"backbone": "transformers"}, {}),
    "a-sample-at-a-time": (2, RESHARD, {"model": "jamba", "no_eval": True}, {}),
    "int8-dora": (2, {}, KL | {"quantize": "int8", "lora__dora": True}, {}),
    "nf4": (2, RESHARD, KL | {"quantize": "nf4"}, {}),
    "tables": (2, {}, KL | {"lora__train_embeddings": True}, {}),
    "tensor-rows": (2, {"tensor": 2}, KL | {"model": "extended"}, {}),
    "full": (2, {}, FULL, {}),
    "full-reshard": (2, RESHARD, FULL, {}),
    "full-tensor": (2, {"tensor": 2}, FULL, {}),
    "distill": (2, RESHARD, DISTILL, {"pass_size": 12}),
    "distill-tensor": (2, {"tensor": 2}, DISTILL, {}),
    "distill-tensor-full": (2, {"tensor": 2}, DISTILL | FULL, {}),
    "distill-pipeline": (2, {"pipeline": 2}, DISTILL, {}),
    "distill-context": (2, {"context": 2}, DISTILL, {}),
    "distill-static": (2, {}, DISTILL, {"static_shapes": True}),
    "tensor-fsdp": (4, {"tensor": 2}, TOOLS, {}),
    "pipeline-fsdp": (4, {"pipeline": 2}, KL, {}),
}
QUICK = ("three-tools-kl", "three-sparse")


@pytest.fixture(scope="module")
def runs(zoo, tmp_path_factory, request):
    """Gives a case's two folders. The selected cases with the same ranks share a launch."""
    root = tmp_path_factory.mktemp("layouts")
    selected = [
        item.callspec.params["name"]
        for item in request.session.items
        if item.module is request.module
    ]

    def config(folder, model="llama", distils=False, **keys):
        make = on_policy_config if distils else grpo_config
        if model == "extended" and not (root / model).exists():  # the new tokens' rows train
            extended(talker(zoo), root / model, ["green lamp", "north window"])
        path = root / model if model == "extended" else talker(zoo, model)
        return make(zoo, root / folder, path, epsilon=1e-6, **keys)

    def folders(name):
        ranks, _, both, _ = CASES[name]
        if not list(root.glob(f"{ranks}-*")):
            cases = {each: CASES[each] for each in selected if CASES[each][0] == ranks}
            configs = [
                config(f"{ranks}-{each}", parallel=parallel, **common, **own)
                for each, (_, parallel, common, own) in cases.items()
            ]
            run_cases(ranks, configs)
        single = "1-" + next(each for each, case in CASES.items() if case[2] == both)
        if not (root / single).exists():
            run_cases(1, [config(single, share_prefixes=False, **both)])
        return root / f"{ranks}-{name}", root / single

    return folders


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_matches_one_process_that_shares_nothing(runs, name):
    got, want = runs(name)
    assert_same_rollout_run(got, want)
    _, parallel, both, own = CASES[name]
    if "tools" in both:
        assert min(metric(got, "tool_calls")) > 0
    if "objective__beta" in both:
        first, *later = metric(got, "kl")
        assert abs(first) < 1e-6 and min(later) > 1e-4
    if "sparse" in name:
        assert metric(got, "flat_group_share") == [0, 1, 0]
        assert [metric(got, key)[1] for key in ("computed_tokens", "flops", "grad_norm")] == [0] * 3
        assert metric(got, "sampler_gap")[1] is None
    if "rows" in name:
        assert any("rows" in key and each.any() for key, each in gradients(got).items())
    if "reshard" in parallel:
        assert facts(got, 0)["keep_gathered"] != parallel["reshard"]
    if "pass_size" in own:
        assert max(facts(got, 0)["trunks"]) > 0
