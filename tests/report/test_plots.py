"""The report's plots, without a run."""

import os
import re
import sys

import matplotlib
import pytest

from finetune.report.page import curve, plot
from tests.support.launch import execute

pytestmark = pytest.mark.usefixtures("real_plots")

ROWS = [{"step": step, "loss": 1 / step} for step in range(1, 6)]


def test_plots_on_one_page_share_no_id():
    page = plot("Loss", curve(ROWS, "loss")) + plot("Learning rate", curve(ROWS, "loss"))
    ids = re.findall(r' id="([^"]*)"', page)
    assert len(ids) == len(set(ids))
    links = re.findall(r'href="([^"]*)"', page)
    assert len(links) == 2 * len(ROWS)
    assert set(links) <= {f"#{name}" for name in ids}


def test_a_plot_neither_reads_nor_changes_the_users_settings():
    expected = plot("Loss", curve(ROWS, "loss"))
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        before = matplotlib.rcParams.copy()
        assert plot("Loss", curve(ROWS, "loss")) == expected
        assert dict.items(matplotlib.rcParams) == dict.items(before)


def test_a_curve_without_finite_values_is_not_drawn():
    assert plot("Loss", curve([{"step": 1, "loss": float("nan")}, {"step": 2}], "loss")) == ""


def test_matplotlib_loads_late_and_without_a_notebooks_backend():
    script = """
import sys
from finetune import command
from finetune.report import page, run_report
assert "matplotlib" not in sys.modules
command.run(lambda: print(page.plot("Loss", page.Curve("", [1], [0.0]))))
"""
    result = execute([sys.executable, "-c", script], env=os.environ | {"MPLBACKEND": "absent"})
    assert "<svg" in result.stdout and not result.stderr
