import gc
import os
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from tests.support import shortcuts

os.environ.update(
    PJRT_DEVICE="CPU",
    TPU_SKIP_MDS_QUERY="1",
    AWS_EC2_METADATA_DISABLED="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TRANSFORMERS_VERBOSITY="error",
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
)
os.environ.setdefault("OMP_NUM_THREADS", "1")

collect_ignore = ["device"]  # it needs a process of its own, so it runs only when it is named

# In CI, these are the only reasons to skip, since installing something would not remove them.
SKIPS_ALLOWED_IN_CI = [
    "this processor",
    "this combination",
    "needs Linux",
    "needs root",
    "needs AWS's neuronx-distributed",  # only AWS's own index has it
]


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory(prefix="shardtune-cache-")
    config.add_cleanup(cache.cleanup)
    # These take seconds to make, so xdist's workers share them, and so do all of CI's commands.
    shared = os.environ.setdefault("SHARDTUNE_TEST_CACHE", str(Path(cache.name, "shared")))
    for name in ("kernels", "proofs"):
        Path(shared, name).mkdir(parents=True, exist_ok=True)
        Path(cache.name, name).symlink_to(Path(shared, name))
    os.environ["SHARDTUNE_CACHE"] = cache.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of each n cases of a `quick_every(n)` test, one is quick, one extended, and the rest slow."""
    cases = Counter()
    for item in items:
        mark = item.get_closest_marker("quick_every")
        if mark and not item.get_closest_marker("slow"):
            place = cases[item.function] % mark.args[0]
            if place:
                item.add_marker("extended" if place == mark.args[0] // 2 else "slow")
            cases[item.function] += 1


def fail_a_skip_in_ci(report):
    """Turns a skip into a failure where CI is set, so that no missing tool goes unnoticed."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if not any(allowed in reason for allowed in SKIPS_ALLOWED_IN_CI):
            report.outcome = "failed"
            report.longrepr = f"CI must run this test. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_a_skip_in_ci((yield))


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    with shortcuts.without_fsync():
        yield


@pytest.fixture(scope="module", autouse=True)
def short_garbage_collections():
    """Keeps what has been imported so far out of each later `gc.collect()`."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def empty_plots():
    """Yields the function that really draws them, for `real_plots`."""
    from finetune.report import page

    draw = page.draw_plot
    with shortcuts.with_empty_plots():
        yield draw


@pytest.fixture
def real_plots(empty_plots, monkeypatch):
    """Has matplotlib draw the curves, for a test that looks inside them."""
    monkeypatch.setattr("finetune.report.page.draw_plot", empty_plots)


@pytest.fixture(autouse=True)
def logging_on():
    from finetune.errors import start_logging

    start_logging()


@pytest.fixture(autouse=True)
def same_draws():
    """Or a test's random inputs would depend on which tests ran before it."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(params=["compiled", "plain"])
def either_cpu_kernels(request, monkeypatch):
    """As with a C++ compiler, and as without."""
    from finetune.backends.cpu import start_kernels
    from model.kernels.cpu import operators

    start_kernels()
    if request.param == "plain":
        monkeypatch.setattr(operators, "loaded", None)
    elif operators.loaded is None:
        import torch

        if "AVX" not in torch.backends.cpu.get_cpu_capability():
            pytest.skip("there are no kernels for this processor")
        pytest.skip("needs g++ on Linux")


@pytest.fixture
def countable_products(monkeypatch):
    """PyTorch's FLOP counter sees neither oneDNN's operator nor our own kernels."""
    monkeypatch.setattr("model.kernels.matmul.USE_ONEDNN", False)
    monkeypatch.setattr("model.kernels.cpu.operators.can_read", lambda _: False)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.support.tiny import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))
