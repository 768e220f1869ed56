"""Slow work that tests leave out, since nothing reads its result.

As a program, this runs worker.py without that work. The real commands leave nothing out.
"""

import runpy
from unittest import mock


def without_fsync():
    """Returns a patch whose effect only a power cut would show."""
    return mock.patch("os.fsync", lambda descriptor: None)


def with_empty_plots():
    """Returns a patch that leaves a report's plots empty. Drawing them outlasts a tiny run."""
    return mock.patch("finetune.report.page.draw_plot", lambda *_: '<svg viewBox="0 0 1 1"></svg>')


if __name__ == "__main__":
    with without_fsync(), with_empty_plots():
        runpy.run_module("tests.support.worker", run_name="__main__")
