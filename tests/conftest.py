import os
import tempfile

import pytest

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


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory(prefix="shardtune-cache-")
    config.add_cleanup(cache.cleanup)
    os.environ["SHARDTUNE_CACHE"] = cache.name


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
        pytest.skip("this machine can't compile the kernels")


@pytest.fixture
def countable_products(monkeypatch):
    """PyTorch's FLOP counter sees neither oneDNN's operator nor our own kernels."""
    monkeypatch.setattr("model.kernels.matmul.USE_ONEDNN", False)
    monkeypatch.setattr("model.kernels.cpu.operators.can_read", lambda _: False)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.support.tiny import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))
