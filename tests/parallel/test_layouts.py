"""Every layout against one process: loss, evaluation, sample answers and every gradient."""

from pathlib import Path

import pytest
import torch

from finetune.backends.cpu import CPU
from finetune.checkpoint.locating import open_model
from finetune.config.parsing import config_from
from finetune.errors import UserError
from finetune.parallel.layout import Layout
from finetune.planning.validation import refuse_what_cannot_run
from finetune.weights.merge import merged
from finetune.weights.native import NativeModel
from tests.support.launch import (
    assert_never_began,
    assert_same_run,
    assert_same_tensors,
    facts,
    metric,
    run,
    run_cases,
    weights,
)

DEEP = "llama-tied-deep"
INTERLEAVED = {"pipeline": 2, "pipeline_schedule": "interleaved"}
# Among so many gradients, one is zero but for rounding. With an epsilon of 1e-8, Adam would make a
# step of its sign.
WHOLE_WEIGHTS = {"optim__lr": 3e-4, "epsilon": 1e-6}
FULL, TABLES = (
    {"lora__enable": False, **WHOLE_WEIGHTS},
    {"lora__train_embeddings": True, **WHOLE_WEIGHTS},
)
# name: ranks, family, parallel keys, other keys
CASES = {
    "fsdp-2": (2, DEEP, {"reshard": True}, {}),
    "replicate": (2, DEEP, {"replicate": 2}, {}),
    "tensor": (2, DEEP, {"tensor": 2}, {}),
    "pipeline": (2, DEEP, {"pipeline": 2}, {}),
    "interleaved": (2, DEEP, INTERLEAVED, {}),
    "context": (2, DEEP, {"context": 2}, {}),
    "fsdp-kept-gathered": (2, DEEP, {}, {"checkpoint": False}),
    "fsdp-moe": (2, "mixtral", {"reshard": True}, {}),
    "fsdp-static": (2, DEEP, {}, {"static_shapes": True}),
    "fsdp-static-moe": (2, "mixtral", {}, {"static_shapes": True}),
    "fsdp-full": (2, DEEP, {}, FULL),
    "fsdp-nf4": (2, "llama", {"reshard": True}, {"quantize": "nf4"}),
    "fsdp-int8-dora": (2, "llama", {}, {"quantize": "int8", "lora__dora": True}),
    "fsdp-tables": (2, "llama", {}, TABLES),
    "tensor-full-biases": (2, "llama-biased", {"tensor": 2}, FULL),
    "tensor-one-kv-head-dora": (2, "falcon", {"tensor": 2}, {"lora__dora": True}),
    "tensor-qk-norm-full": (2, "qwen3-moe", {"tensor": 2}, FULL),
    "tensor-softcap": (2, "gemma2", {"tensor": 2}, {"checkpoint": False}),
    "tensor-int8": (2, "llama", {"tensor": 2}, {"quantize": "int8"}),
    "tensor-fp8-some-targets": (
        2,
        "llama",
        {"tensor": 2},
        {"quantize": "fp8", "lora__targets": ["wq", "wv", "w3"]},
    ),
    "fsdp-fp8-moe": (2, "mixtral", {"reshard": True}, {"quantize": "fp8"}),
    "tensor-new-rows": (2, "extended", {"tensor": 2}, {"lora__train_embeddings": "new"}),
    "pipeline-tied-tables": (2, DEEP, {"pipeline": 2}, TABLES),
    "context-window": (2, "mixtral", {"context": 2}, {}),
    "fsdp-3": (3, DEEP, {"reshard": True}, {}),
    "replicate-fsdp": (4, DEEP, {"replicate": 2}, {}),
    "tensor-fsdp": (4, DEEP, {"tensor": 2, "reshard": True}, {}),
    "pipeline-fsdp": (4, DEEP, {"pipeline": 2}, {}),
    "context-fsdp": (4, DEEP, {"context": 2}, {}),
    "replicate-tensor": (4, DEEP, {"replicate": 2, "tensor": 2}, {}),
    "replicate-pipeline": (4, DEEP, {"replicate": 2, "pipeline": 2}, {}),
    "replicate-context": (4, DEEP, {"replicate": 2, "context": 2}, {}),
    "tensor-pipeline": (4, DEEP, {"tensor": 2, "pipeline": 2}, {}),
    "tensor-context": (4, DEEP, {"tensor": 2, "context": 2}, {}),
    "pipeline-context": (4, DEEP, {"pipeline": 2, "context": 2}, {}),
    "four-stages": (4, DEEP, {"pipeline": 4}, {}),
    "interleaved-fsdp-full": (4, DEEP, INTERLEAVED, FULL),
    "tensor-4": (4, "mixtral", {"tensor": 4}, {}),
    "context-4": (4, "mixtral", {"context": 4}, {}),
    "tensor-context-static": (4, "mixtral", {"tensor": 2, "context": 2}, {"static_shapes": True}),
    "pipeline-fsdp-moe": (4, "mixtral", {"pipeline": 2}, {}),
    "tensor-fsdp-tables": (4, "llama", {"tensor": 2}, TABLES),
    "tensor-pipeline-fsdp": (8, DEEP, {"tensor": 2, "pipeline": 2}, {}),
}
RESUMED = [name for name, (_, family, _, other) in CASES.items() if family == DEEP and not other]
# `make test` runs these, and `make test-slow` the rest.
QUICK = {
    *("fsdp-2", "replicate", "tensor", "pipeline", "interleaved", "context", "fsdp-kept-gathered"),
    *("fsdp-moe", "fsdp-full", "fsdp-nf4"),
    *("tensor-fsdp", "pipeline-context"),  # in one launch of four ranks
}


def cases(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


class Runs:
    """Launches once for each group and number of ranks.

    Every run stops after step 3 of 4, to be resumed elsewhere.
    """

    def __init__(self, zoo, root):
        self.zoo, self.root, self.launched = zoo, root, set()

    def model(self, family):
        if family != "extended":
            return self.zoo.hf(family)
        if not (self.root / family).exists():
            from finetune.vocab.extension import add_tokens

            add_tokens(
                NativeModel.open(str(self.zoo.hf())),
                ["green lamp", "slow music", "north window"],
                self.root / family,
            )
        return self.root / family

    def config(self, folder, ranks, family, parallel, other, **extra):
        packs = 3 if ranks == 3 else 4
        world = 1 if folder.startswith("single") else ranks
        data_ranks = world // (
            parallel.get("tensor", 1) * parallel.get("pipeline", 1) * parallel.get("context", 1)
        )
        common = dict(
            max_steps=4,
            num_microbatches=packs // data_ranks,
            sample_prompts=["green lamp", "slow"],
            sample_max_tokens=3,
        )
        return self.zoo.config(
            self.root / folder, self.model(family), parallel=parallel, **common, **other, **extra
        )

    def parallel(self, name):
        ranks, quick = group = CASES[name][0], name in QUICK
        if group not in self.launched:
            self.launched.add(group)
            names = [n for n, case in CASES.items() if (case[0], n in QUICK) == group]
            configs = [self.config(n, *CASES[n], stop_after=3) for n in names]
            if ranks in (2, 4):  # and the other way round: from two FSDP ranks into these layouts
                source = self.root / "fsdp-2" if quick and ranks == 2 else self.parallel("fsdp-2")
                configs += [
                    self.config(f"into-{n}", *CASES[n], copy_of=str(source))
                    for n in RESUMED
                    if n in names
                ]
            run_cases(ranks, configs)
        return self.root / name

    def single(self, name, **extra):
        ranks, family, _, other = CASES[name]
        other = {
            key: value for key, value in other.items() if key not in ("static_shapes", "checkpoint")
        }
        folder = "-".join(map(str, ["single", ranks == 3, family, *other.items(), *extra.values()]))
        if not (self.root / folder).exists():
            run_cases(
                1,
                [
                    self.config(
                        folder,
                        ranks,
                        family,
                        {},
                        other,
                        share_prefixes=False,
                        checkpoint=False,
                        **extra,
                    )
                ],
            )
        return self.root / folder


@pytest.fixture(scope="module")
def runs(zoo, tmp_path_factory):
    return Runs(zoo, tmp_path_factory.mktemp("layouts"))


@pytest.mark.parametrize("name", cases(CASES))
def test_matches_one_process(runs, name):
    assert_same_run(runs.parallel(name), runs.single(name, stop_after=3))
    assert len(set(metric(runs.parallel(name), "target_tokens"))) > 1


@pytest.mark.parametrize(
    "name",
    cases(
        [
            *RESUMED,
            "fsdp-full",
            "fsdp-nf4",
            "fsdp-int8-dora",
            "interleaved-fsdp-full",
            "tensor-fsdp-tables",
        ]
    ),
)
def test_resumes_in_one_process_and_exports_the_same_model(runs, name):
    ranks, family, _, other = CASES[name]
    config = runs.config(
        f"single-from-{name}", ranks, family, {}, other, copy_of=str(runs.parallel(name))
    )
    run_cases(1, [config])
    resumed, unbroken = Path(config["run_dir"]), runs.single(name)
    torch.testing.assert_close(metric(resumed), metric(unbroken), atol=1e-5, rtol=1e-5)
    exports = (
        merged(base, trained)
        for base, trained in (open_model(None, path) for path in (resumed, unbroken))
    )
    assert_same_tensors(
        *({name: lazy.load() for name, lazy in tensors.items()} for tensors in exports)
    )


@pytest.mark.parametrize("name", cases(name for name in RESUMED if CASES[name][0] in (2, 4)))
def test_two_ranks_resume_in_this_layout(runs, name):
    runs.parallel(name)
    torch.testing.assert_close(
        metric(runs.root / f"into-{name}"), metric(runs.single(name)), atol=1e-5, rtol=1e-5
    )
    assert_same_tensors(weights(runs.root / f"into-{name}"), weights(runs.single(name)))


@pytest.mark.parametrize("name", cases(["fsdp-2", "tensor", "fsdp-nf4", "tensor-pipeline-fsdp"]))
def test_ranks_hold_the_frozen_matrices_once_between_them(runs, name):
    def matrices(run_dir, rank):
        return sum(
            size
            for tensor, size in facts(run_dir, rank)["frozen"].items()
            if ".w" in tensor.removesuffix(".weight")
        )

    ranks, whole = CASES[name][0], matrices(runs.single(name, stop_after=3), 0)
    held = [matrices(runs.parallel(name), rank) for rank in range(ranks)]
    assert sum(held) == whole and max(held) <= 1.25 * whole / ranks


@pytest.mark.slow
def test_only_the_end_stages_hold_the_embedding_and_the_head(runs):
    held = [facts(runs.parallel("four-stages"), rank)["frozen"] for rank in range(4)]
    assert ["tok_embeddings.weight" in names for names in held] == [
        True,
        False,
        False,
        True,
    ]  # tied: the head
    assert [
        len({name.split(".")[1] for name in names if name.startswith("layers")}) for names in held
    ] == [1, 2, 1, 1]


def test_weights_stay_gathered_only_when_allowed(runs):
    assert facts(runs.parallel("fsdp-kept-gathered"), 0)["keep_gathered"]
    assert not facts(runs.parallel("fsdp-2"), 0)["keep_gathered"]


@pytest.mark.parametrize(
    "world, changes, message",
    [
        (4, {"parallel__tensor": 3}, "does not divide 4 ranks"),
        (8, {"parallel__tensor": 8}, "must divide the 4 heads"),
        (4, {"parallel__pipeline": 4, "num_microbatches": 4}, "4 stages of 2 blocks"),
        (2, {"parallel__pipeline": 2}, "num_microbatches of at least 2"),
        (2, {"parallel__tensor": 2, "quantize": "nf4"}, "multiples of 64"),
    ],
)
def test_an_impossible_layout_names_ones_that_work(zoo, world, changes, message):
    config = config_from(zoo.config("unused", **changes))
    with pytest.raises(UserError, match=f"{message}.*these would work"):
        refuse_what_cannot_run(
            config,
            Layout.of(config, world),
            NativeModel.open(config.model_id_or_path).backbone,
            CPU,
        )


def test_an_impossible_layout_is_refused_before_anything_is_written(zoo, tmp_path):
    with pytest.raises(UserError, match="does not divide 1 ranks"):
        run(zoo.config(tmp_path / "run", parallel__tensor=2))
    assert_never_began(tmp_path / "run")
