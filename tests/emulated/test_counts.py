"""The counts that docs/performance.md gives for a block of Llama 3.1 8B."""

import pytest

from tests.emulated.counts import count

pytestmark = pytest.mark.emulated


def assert_as_planned(counts):
    assert counts.kept == pytest.approx(counts.planned, rel=0.1)


def test_a_block_launches_few_kernels_and_its_adapters_move_little(emulation):
    adapted = count(emulation)
    assert 20 < adapted.kernels <= 80
    assert 1e9 < adapted.moved - count(emulation, adapters=False).moved < 2e9
    assert_as_planned(adapted)


@pytest.mark.slow
@pytest.mark.parametrize(
    "quantize, gpu", [("int8", "H100"), ("nf4", "H100"), ("fp8", "H100"), ("fp8", "A100")]
)
def test_a_quantised_block_keeps_what_is_planned(emulation, quantize, gpu):
    assert_as_planned(count(emulation, quantize, gpu=gpu))


@pytest.mark.slow
def test_recomputing_keeps_only_the_input_and_skips_the_last_matmul(emulation):
    recomputed = count(emulation, recomputed=True)
    assert_as_planned(recomputed)
    last_matmul = 4096 * 4096 * 14336
    assert recomputed.multiply_adds < 1.5 * count(emulation).multiply_adds - 0.95 * last_matmul
