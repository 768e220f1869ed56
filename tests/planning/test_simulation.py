"""The plan's memory and traffic, against the real engine on fake tensors."""

import json

import pytest

from benchmarks.common import python, reports


@pytest.mark.parametrize(
    "case, blocks",
    [
        pytest.param(["Mixtral 8x22B", 16, {"expert": 4}], 8, marks=pytest.mark.extended),
        pytest.param(["DeepSeek V3", 16, {"reshard_adapters": True}], 5, marks=pytest.mark.slow),
        pytest.param(["DeepSeek V3", 16, {"expert": 16}], 8, marks=pytest.mark.slow),
        pytest.param(["Qwen3.5-27B", 8, {"context": 8}, 131072, 1], 16, marks=pytest.mark.slow),
    ],
    ids=["experts in shards", "resharded adapters", "experts", "context"],
)
def test_the_plan_is_near_the_simulation(case, blocks):
    (found,) = reports(
        python("benchmarks.simulate", "--case", json.dumps(case), "--blocks", blocks)
    )
    memory, received, planned = found["memory"], found["received"], found["planned"]
    assert memory["peak"] < memory["planned"]
    assert memory["planned"] - memory["unsimulated"] == pytest.approx(memory["peak"], rel=0.2)
    assert planned["total"] == pytest.approx(received["total"], rel=0.03)
    assert planned["weights"] == pytest.approx(received["gather"], rel=0.03, abs=0.02)
    traded = planned.get("tokens to experts", 0) + planned.get("activations", 0)
    assert traded == pytest.approx(received.get("all-to-all", 0), rel=0.01)
