"""A machine that can't build the CPU's kernels trains all the same."""

import pytest

from tests.support.launch import execute, metric, run, train_command


@pytest.mark.parametrize("compiler, warns", [("no-such-compiler", False), ("false", True)])
def test_it_trains_to_the_same_losses(zoo, tmp_path, compiler, warns):
    command = train_command(zoo.config(tmp_path / "plain"))
    result = execute(command, env={"CXX": compiler})
    assert ("The fast CPU kernels can't be used" in result.stderr) == warns
    fast = run(zoo.config(tmp_path / "fast"))
    assert metric(tmp_path / "plain") == pytest.approx(metric(fast), abs=1e-5)
