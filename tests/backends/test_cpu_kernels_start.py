"""A machine that can't build the CPU's kernels, or has damaged ones, trains all the same."""

import pytest

from finetune.backends.cpu import _compiled
from tests.support.launch import execute, metric, run, train_command


@pytest.mark.parametrize("compiler, warns", [("no-such-compiler", False), ("false", True)])
def test_it_trains_to_the_same_losses(zoo, tmp_path, monkeypatch, compiler, warns):
    command = train_command(zoo.config(tmp_path / "plain"))
    with monkeypatch.context() as patch:
        patch.setenv("CXX", compiler)
        result = execute(command)
    assert ("The fast CPU kernels can't be used" in result.stderr) == warns
    fast = run(zoo.config(tmp_path / "fast"))
    assert metric(tmp_path / "plain") == pytest.approx(metric(fast), abs=1e-5)


@pytest.mark.parametrize("damage", [lambda whole: whole[:-9], bytes.swapcase])
def test_a_damaged_library_is_compiled_again(tmp_path, monkeypatch, capsys, damage):
    monkeypatch.setenv("SHARDTUNE_CACHE", str(tmp_path))
    calls = tmp_path / "calls"
    script = f'echo >> {calls}; for last; do :; done; echo "a whole library" > "$last"'
    compiler = ["sh", "-c", script]
    path = _compiled(compiler)
    whole = path.read_bytes()
    assert _compiled(compiler) == path and len(calls.read_text()) == 1
    path.write_bytes(damage(whole))
    assert _compiled(compiler).read_bytes() == whole and len(calls.read_text()) == 2
    assert f"{path} is damaged" in capsys.readouterr().err
