"""The choice of a layout and of resharded adapters, and the traffic that `plan` prints."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.common import LLAMA_8B, shape
from benchmarks.large_models import MIXTRAL_8X22B
from finetune import api
from finetune.autoconfig.defaults import data_with_defaults
from finetune.backends.runtime import GIB
from finetune.config.parsing import config_from, load_config
from finetune.data.diagnostics import statistics
from finetune.objectives import objective_for
from finetune.plan import estimate
from finetune.planning.layouts import expert_axis_tip
from finetune.planning.plan import USABLE
from finetune.planning.planner import resolve_auto
from finetune.planning.rollouts import samples_locally
from finetune.planning.workload import fit_to_data
from finetune.tokenizer.opening import codec_for
from finetune.training.announcement import announce
from tests.support import tiny
from tests.support.launch import config_file
from utils import plan

MIXTRAL_8X7B = LLAMA_8B | dict(model_type="mixtral", num_local_experts=8, vocab_size=32000)
EXPERT_BYTES = 32 * 8 * 3 * 4096 * 14336 * 2
# At rank 128, the adapters of its 1,024 experts take 4.1 GiB.
MANY_EXPERTS = shape(
    dim=2048,
    hidden=768,
    layers=16,
    heads=16,
    kv_heads=4,
    vocab=32000,
    model_type="mixtral",
    num_local_experts=64,
)


@pytest.fixture
def keys(tmp_path):
    def for_model(model, **changes):
        folder = tmp_path / f"model-{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(model))
        return {
            "model_id_or_path": str(folder),
            "run_dir": str(tmp_path / "run"),
            "data": {"data": "none.jsonl"},
            "seq_len": 4096,
            "records_per_step": 16,
            "lora": {"rank": 16},
        } | changes

    return for_model


def planned(keys, devices, memory):
    return estimate(config_from(keys), devices, memory)


def axes(result):
    return {axis: size for axis, size in result.parallel.items() if size > 1}


def test_plan_prints_what_each_layout_receives(keys, capsys):
    path = config_file(keys(MIXTRAL_8X7B, checkpoint=True))
    assert plan.main([str(path), "--devices", "8", "--memory", "40", "--json"]) == 0
    said = capsys.readouterr()
    result = json.loads(said.out)
    own, best = result["layout"], result["recommended"]
    assert result["recommended_layout"] == "parallel.expert: 8" and best["parallel"]["expert"] == 8
    assert own["step_tokens"] == best["step_tokens"] == 16 * 4096

    # A rank has two micro-batches, and gathers the other ranks' shards twice for each.
    gathered = own["received_gib"]["weights"]
    assert 1 < gathered * GIB / (2 * 2 * EXPERT_BYTES * 7 / 8) < 1.05
    assert own["received_gib"]["tokens to experts"] == 0
    # A token's two rows go there and back in each block: forward, recomputed and backward.
    rows = best["received_gib"]["tokens to experts"]
    assert rows * GIB == pytest.approx(2 * 4096 * 2 * (4096 * 2) * 2 * 32 * 3 * 7 / 8)
    assert best["received_gib"]["weights"] < 0.1
    assert re.search(rf"weights +{gathered:.2f} GiB +0.0\d GiB", said.err)
    assert re.search(rf"tokens to experts +0.00 GiB +{rows:.2f} GiB", said.err)


def test_the_hours_count_the_traffic(keys):
    def hours(**parallel):
        config = config_from(keys(MIXTRAL_8X7B, parallel=parallel, seq_len=1024))
        return estimate(config, 8, None, "l40s").hours_and_cost()[0][0]

    assert hours() > 3 * hours(expert=8)


def test_the_balancing_loss_gathers_the_weights_a_third_time(keys):
    def received(**changes):
        full = keys(MIXTRAL_8X7B, lora={"enable": False}, records_per_step=256, **changes)
        result = planned(full | {"parallel": {"reshard": True}}, 64, 80).result()
        return result.layout.received_gib["weights"]

    assert received() / received(router_aux_loss_coef=0) == pytest.approx(1.5, rel=0.01)


def test_the_expert_axis_gathers_no_expert_and_leaves_room_for_uneven_routing(keys):
    def parts(**parallel):
        changes = dict(parallel=parallel | {"reshard": True}, checkpoint=True)
        return planned(keys(MIXTRAL_8X7B, **changes), 8, 80).plan.parts

    alone, half, whole = parts(), parts(expert=2), parts(expert=8)
    assert alone["frozen weights"] == half["frozen weights"] == whole["frozen weights"]
    of_experts = [each["gathered weights"] - whole["gathered weights"] for each in (alone, half)]
    assert of_experts[0] == pytest.approx(2 * of_experts[1]) and of_experts[1] > EXPERT_BYTES / 32
    assert "room for uneven routing" not in alone
    assert 0 < half["room for uneven routing"] < whole["room for uneven routing"]


def test_a_teachers_experts_stay_on_their_ranks_too(keys):
    given = keys(MIXTRAL_8X7B, checkpoint=True, seq_len=512)
    teaching = {"objective": {"kind": "distill", "teacher": given["model_id_or_path"]}}
    alone, large, split = (
        api.plan(given | teaching | {"parallel": {"expert": size}}, devices=8, memory=memory)
        for size, memory in ((1, 640), (1, 80), (8, 640))
    )
    assert (alone.parts["the teacher"] - split.parts["the teacher"]) * GIB > EXPERT_BYTES / 16
    assert large.parts["the teacher"] == split.parts["the teacher"]  # it takes the axis by itself
    untaught = api.plan(given | {"parallel": {"expert": 8}}, devices=8, memory=80)
    rows = [each.layout.received_gib["tokens to experts"] for each in (split, untaught)]
    assert rows[0] == pytest.approx(rows[1] * 4 / 3)  # one more pass beside the student's three


def test_a_sampler_never_gathers_the_experts(keys):
    objective = {"rewards": ["exact_match"], "max_tokens": 256}
    given = keys(MANY_EXPERTS, objective=objective, data={"instruct_data": "none.jsonl"})
    alone, split = (planned(given | {"parallel": {"expert": size}}, 4, 80) for size in (1, 4))
    assert samples_locally(alone.plan, 80 * GIB) and not samples_locally(split.plan, 80 * GIB)
    assert "decode in lockstep" in " ".join(split.about_steps)
    assert axes(split.result().recommended) == {}


@pytest.mark.parametrize(
    "model, changes, devices",
    [
        (LLAMA_8B, {}, 8),
        (MANY_EXPERTS | {"num_local_experts": 8}, {}, 4),
        (MANY_EXPERTS, {"device": "cpu", "parallel": {"reshard": True}}, 4),
        (LLAMA_8B, {"records_per_step": 2}, 8),
    ],
    ids=["dense", "few experts", "cpu", "small step"],
)
def test_without_a_real_gain_fsdp_stays_alone(keys, model, changes, devices):
    found = planned(keys(model, **changes), devices, 80)
    assert axes(found.result().recommended) == {}
    assert expert_axis_tip(found.config, found.plan, found.capacity) is None


def test_a_run_that_gathers_many_experts_is_told_at_start_up(keys, zoo, capsys):
    given = keys(MIXTRAL_8X22B, data={"instruct_data": zoo.train}, max_steps=2)
    tiny.tokenizer().save_pretrained(given["model_id_or_path"])

    def tips(**parallel):
        found = planned(given | {"parallel": parallel}, 16, 80)
        config, base = found.config, found.base
        data = data_with_defaults(config, base, codec_for(config, base.files), 16)
        workload = fit_to_data(data, found.plan, found.capacity, objective_for(config))
        announce(config, base, data, statistics(data, 16), workload, found.capacity)
        return re.findall("FSDP gathers every expert.*", capsys.readouterr().err)

    (tip,) = tips()
    found = re.search(r"parallel.expert: 8.* with ([\d.]+) GiB .* not (\d+)", tip)
    assert float(found[2]) > 5 * float(found[1])
    assert tips(expert=8) == []


def test_adapters_are_resharded_where_they_are_too_large_to_hold_whole(keys):
    def of(devices=4, memory=24, rank=128, **parallel):
        return planned(keys(MANY_EXPERTS, lora={"rank": rank}, parallel=parallel), devices, memory)

    large = of(memory=40)
    assert large.plan.reshards_adapters and of(memory=40, reshard_adapters=False).result().fits
    # Smaller ones are resharded only if that makes the run fit.
    small = of(rank=8)
    least = replace(small.plan, recomputed_blocks=16, keep_gathered=False).total / USABLE
    for capacity, reshards in ((1.01 * least, False), (0.99 * least, True)):
        assert resolve_auto(small.config, small.plan, capacity).reshards_adapters == reshards
    for other in (of(memory=80), of(rank=16), of(devices=1), of(pipeline=2), of(expert=4)):
        assert not other.plan.reshards_adapters
    without_fsdp = replace(large.plan, backend=replace(large.plan.backend, has_fsdp=False))
    assert not resolve_auto(large.config, without_fsdp, large.capacity).reshards_adapters

    whole = of(reshard_adapters=False, memory=16).result()
    assert re.match(r"These should fit: parallel.reshard_adapters: true \(", whole.advice)
    large.plan.blueprint.backbone.uses_every_adapter = False
    assert not resolve_auto(large.config, large.plan, large.capacity).reshards_adapters


@pytest.fixture
def written(keys, tmp_path):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [tiny.chat(n, "lamp " * 999) for n in "ab" * 20])

    def by_init(model, devices, memory, **given):
        folder = keys(model)["model_id_or_path"]
        path = api.init(folder, data, f"{folder}.yaml", devices=devices, memory=memory, **given)
        assert plan.main([str(path), "--devices", str(devices), "--memory", str(memory)]) == 0
        return load_config(path), Path(path).read_text()

    return by_init


def test_init_writes_a_layout_that_moves_far_less_although_fsdp_alone_fits(written):
    config, text = written(MIXTRAL_8X7B, 8, 30)
    assert config.parallel.expert == 8 and config.quantize is None
    assert re.search(r"expert: 8 +# by estimate [\d.]+ times as fast, with .* GiB", text)
    assert written(MIXTRAL_8X7B, 8, 40, parallel={"replicate": 2})[0].parallel.expert == 1


def test_init_keeps_the_rank_of_adapters_that_several_devices_can_shard(written):
    # With so many experts, the adapters at rank 16 take 2 GiB, and the weights 36.
    model = MANY_EXPERTS | {"num_local_experts": 256}
    assert written(model, 1, 16)[0].lora.rank < 16
    assert written(model, 3, 16)[0].lora.rank == 16
