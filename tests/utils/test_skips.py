"""In CI, a test that is skipped for a missing tool fails."""

import sys

import pytest

from tests.support.launch import ROOT, execute

TESTS = """
import pytest

@pytest.fixture
def empty_plots(): pass
@pytest.fixture
def logging_on(): pass
@pytest.fixture
def same_draws(): pass

def test_package(): pytest.importorskip("no_such_package")
def test_processor(): pytest.skip("there are no kernels for this processor")
@pytest.mark.skipif(True, reason="needs a tool")
def test_tool(): pass
@pytest.mark.xfail
def test_known_fault(): assert False
"""
WHOLE_FILE = "import pytest; pytest.importorskip('no_such_package')"


@pytest.mark.parametrize(
    "ci, summary",
    [("", "4 skipped, 1 xfailed in"), ("true", "1 failed, 1 skipped, 1 xfailed, 2 errors in")],
)
def test_only_ci_fails_a_skip_for_a_missing_tool(tmp_path, ci, summary):
    (tmp_path / "test_some.py").write_text(TESTS)  # its fixtures keep torch from being imported
    (tmp_path / "test_whole_file.py").write_text(WHOLE_FILE)
    options = ["-q", "-p", "tests.conftest", "--continue-on-collection-errors"]
    env = {"CI": ci, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = execute([sys.executable, "-m", "pytest", *options], False, env=env, cwd=tmp_path)
    assert summary in result.stdout and result.returncode == bool(ci)
