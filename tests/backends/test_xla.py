"""Real torch-xla on the CPU.

XLA runs in subprocesses: a plain backward pass before it starts would break it.
"""

import importlib.util
from collections import Counter
from pathlib import Path

import pytest

from tests.support import stock, tiny
from tests.support.launch import (
    assert_same_run,
    assert_same_tensors,
    facts,
    gradients,
    metric,
    run,
    run_cases,
    weights,
)
from tests.support.pairs import distill_config, pair_config
from tests.support.reference import their_eval_loss
from utils import export

pytestmark = pytest.mark.xla
QUICK = {"XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"}
FAMILIES = ["llama", "mixtral"]
IN_CI = {(2, "llama"), (1, "quiet-mixtral")}


def config(zoo, folder, family, ranks, device="xla", **changes):
    settings = dict(
        max_steps=10,
        num_microbatches=2 // ranks,
        eval_freq=3,
        ckpt_freq=4,
        max_norm=0.5,
        optim__lr=1e-3,
        sample_prompts=["green lamp", "slow"],
        sample_max_tokens=4,
    )
    return zoo.config(folder, zoo.hf(family), device=device, **settings | changes)


@pytest.fixture(scope="module")
def root(zoo, tmp_path_factory):
    root = tmp_path_factory.mktemp("xla")
    run_cases(1, [config(zoo, root / f"cpu-{family}", family, 1, "cpu") for family in FAMILIES])
    run_cases(1, [config(zoo, root / "cpu-half", "llama", 1, "cpu", stop_after=5)])
    return root


@pytest.fixture(scope="module")
def on_xla(zoo, root):
    """Gives a case's run folder. Cases of one number of ranks and one speed share a launch."""

    def run_dir(ranks, name):
        if not (root / f"{ranks}-{name}").exists():
            quiet = {"quiet": True, "lora__dropout": 0.1 * (ranks == 1)}
            cases = {family: (family, {}) for family in FAMILIES}
            cases |= {f"quiet-{family}": (family, quiet) for family in FAMILIES}
            cases["half"] = "llama", {"quiet": True, "stop_after": 5}
            cases["from-cpu"] = "llama", {"quiet": True, "copy_of": str(root / "cpu-half")}
            group = {
                n: case
                for n, case in cases.items()
                if ((ranks, n) in IN_CI) == ((ranks, name) in IN_CI)
            }
            configs = [
                config(zoo, root / f"{ranks}-{n}", family, ranks, **keys)
                for n, (family, keys) in group.items()
            ]
            run_cases(ranks, configs, env=QUICK)
        return root / f"{ranks}-{name}"

    return run_dir


def cases(names, counts=(1, 2)):
    pairs = [(ranks, name) for ranks in counts for name in names]
    return pytest.mark.parametrize(
        "ranks, name",
        [pytest.param(*pair, marks=() if pair in IN_CI else pytest.mark.slow) for pair in pairs],
    )


@cases(FAMILIES)
def test_ten_steps_match_the_cpu(root, on_xla, ranks, name):
    assert_same_run(on_xla(ranks, name), root / f"cpu-{name}")
    assert_same_tensors(weights(on_xla(ranks, name)), weights(root / f"cpu-{name}"))


@cases(FAMILIES, [2])
def test_each_rank_holds_half_of_the_frozen_matrices(root, on_xla, ranks, name):
    def by_module(run_dir, rank):
        """The CPU joins a module's matrices, and XLA holds them apart."""
        sizes = Counter()
        for held, size in facts(run_dir, rank)["frozen"].items():
            if held.startswith("layers") and "norm" not in held:
                sizes[tuple(held.split(".")[:3])] += size
        return sizes

    whole = by_module(root / f"cpu-{name}", 0)
    assert len(whole) == 4
    for rank in range(ranks):
        half = by_module(on_xla(ranks, name), rank)
        assert half + half == whole


@cases([f"quiet-{family}" for family in FAMILIES])
def test_nothing_compiles_after_the_second_step_or_falls_back(on_xla, ranks, name):
    run_dir = on_xla(ranks, name)
    seen = facts(run_dir, 0)
    assert len(seen["compiles"]) == 10 and len(set(seen["compiles"][1:])) == 1
    assert not seen["fallbacks"]
    assert len(set(metric(run_dir, "tokens"))) > 3 and len(set(metric(run_dir, "lr"))) == 10
    # gloo cuts the graph where Neuron's collectives don't.
    assert ranks > 1 or seen["graphs"][7] - seen["graphs"][6] == 1


@cases(["half", "from-cpu"])
def test_runs_move_between_xla_and_the_cpu(zoo, root, on_xla, ranks, name):
    run_dir = on_xla(ranks, name)
    if name == "half":
        run(config(zoo, run_dir, "llama", 1, "cpu"))
    assert metric(run_dir) == pytest.approx(metric(root / "cpu-llama"), abs=1e-5)
    assert_same_tensors(weights(run_dir), weights(root / "cpu-llama"))
    export.main(["--checkpoint", str(run_dir), "--format", "hf", "--out", f"{run_dir}-hf"])
    loss = their_eval_loss(tiny.load_hf(f"{run_dir}-hf"), zoo.eval, tiny.tokenizer())
    assert loss == pytest.approx(metric(run_dir, "eval_loss", "eval")[-1], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_steps_of_records_match_the_cpu_with_any_number_of_passes(zoo, tmp_path, ranks):
    keys = dict(
        data__instruct_data=tiny.write_jsonl(tmp_path / "a.jsonl", tiny.branching_chats(40, 0)),
        records_per_step=9,
        num_microbatches=1,
        max_steps=8,
        epsilon=1e-3,
    )
    run_cases(1, [config(zoo, tmp_path / "cpu", "llama", 1, "cpu", **keys)])
    cases = {"xla": {}, "quiet": {"quiet": True}}
    configs = [config(zoo, tmp_path / n, "llama", 1, **keys | own) for n, own in cases.items()]
    run_cases(ranks, configs, env=QUICK)
    assert_same_run(tmp_path / "xla", tmp_path / "cpu", 2e-5)
    seen = facts(tmp_path / "quiet", 0)
    assert len(set(seen["passes"])) > 1 and len(set(seen["compiles"][1:])) == 1


@pytest.mark.slow
def test_smollm2_trains(zoo, tmp_path):
    cases = {
        device: zoo.config(
            tmp_path / device,
            tiny.SMOLLM,
            device=device,
            seq_len=64,
            no_eval=True,
            no_ckpt=True,
            quiet=True,
            optim__lr=1e-3,
        )
        for device in ("cpu", "xla")
    }
    run_cases(1, [cases["cpu"]])
    run_cases(1, [cases["xla"]], env=QUICK)
    assert metric(tmp_path / "xla") == pytest.approx(metric(tmp_path / "cpu"), abs=1e-3)


@pytest.mark.slow
def test_graph_extraction_saves_nothing(zoo, tmp_path):
    run_cases(
        1,
        [config(zoo, tmp_path / "run", "llama", 1, max_steps=2, quiet=True)],
        env=QUICK | {"NEURON_EXTRACT_GRAPHS_ONLY": "1"},
    )
    assert len(facts(tmp_path / "run", 0)["compiles"]) == 2 and not Path(tmp_path / "run").exists()


@pytest.mark.skipif(
    not importlib.util.find_spec("neuronx_distributed"), reason="needs AWS's neuronx-distributed"
)
@pytest.mark.parametrize("ranks, family", [(2, "llama-biased"), (2, "mixtral"), (4, "qwen3")])
def test_tensor_parallelism_matches_the_cpu(zoo, tmp_path, ranks, family):
    run_cases(1, [config(zoo, tmp_path / "cpu", family, 1, "cpu", max_steps=3)])
    run_cases(
        ranks,
        [config(zoo, tmp_path / "xla", family, ranks // 2, max_steps=3, parallel__tensor=2)],
        env=QUICK,
    )
    assert_same_run(tmp_path / "xla", tmp_path / "cpu")


@pytest.mark.skipif(
    not importlib.util.find_spec("neuronx_distributed"), reason="needs AWS's neuronx-distributed"
)
def test_tensor_parallelism_sums_input_gradients_in_bf16(zoo, tmp_path):
    settings = dict(max_steps=1, dtype="bfloat16", sample_prompts=[])
    run_cases(1, [config(zoo, tmp_path / "cpu", "llama", 1, "cpu", **settings)])
    run_cases(
        2, [config(zoo, tmp_path / "xla", "llama", 1, parallel__tensor=2, **settings)], env=QUICK
    )
    got, want = gradients(tmp_path / "xla"), gradients(tmp_path / "cpu")
    assert all((got[name] - want[name]).norm() <= 0.1 * want[name].norm() for name in want)


@pytest.mark.slow
def test_the_transformers_backbone_matches_the_cpu(zoo, tmp_path):
    kinds = ["gpt_oss", "gemma4-moe", "qwen3_5"]

    def case(kind, device, ranks):
        keys = dict(max_steps=3, num_microbatches=2 // ranks, epsilon=1e-3, device=device)
        return zoo.config(tmp_path / f"{kind}-{device}", stock.saved(zoo, kind), **keys)

    run_cases(1, [case(kind, "cpu", 1) for kind in kinds])
    run_cases(2, [case(kind, "xla", 2) for kind in kinds], env=QUICK)
    for kind in kinds:
        assert_same_run(tmp_path / f"{kind}-xla", tmp_path / f"{kind}-cpu", 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_pairs_and_a_teacher_match_the_cpu(zoo, tmp_path, ranks):
    makers = {"dpo": pair_config, "distill": distill_config}
    for device, count, env in (("cpu", 1, None), ("xla", ranks, QUICK)):
        configs = [
            make(zoo, tmp_path / f"{name}-{device}", device=device, max_steps=5)
            for name, make in makers.items()
        ]
        run_cases(count, configs, env=env)
    for name in makers:
        assert_same_run(tmp_path / f"{name}-xla", tmp_path / f"{name}-cpu")
        assert not facts(tmp_path / f"{name}-xla", 0)["fallbacks"]
