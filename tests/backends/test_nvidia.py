"""A machine with an NVIDIA GPU that PyTorch can't use."""

import warnings

import pytest
import torch

from finetune.backends import cuda
from finetune.backends.detection import start_runtime, usable_device
from finetune.errors import UserError


def with_an_old_driver():
    warnings.warn("The NVIDIA driver on your system is too old", stacklevel=1)
    return False


@pytest.fixture(autouse=True)
def a_card(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(cuda, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)


@pytest.mark.parametrize(
    "start, name", [(start_runtime, "auto"), (start_runtime, "cuda"), (usable_device, "auto")]
)
def test_a_cpu_build_is_named(start, name):
    with pytest.raises(UserError, match="has an NVIDIA GPU.*built without CUDA"):
        start(name)


def test_an_old_driver_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", with_an_old_driver)
    with pytest.raises(UserError, match="driver on your system is too old.*CUDA 13.0"):
        start_runtime("auto")


def test_the_cpu_can_still_be_chosen(monkeypatch):
    assert start_runtime("cpu").backend.name == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert start_runtime("auto").backend.name == "cpu"


def test_the_drivers_other_files_are_no_card(tmp_path):
    (tmp_path / "nvidia0").rename(tmp_path / "nvidiactl")
    assert start_runtime("auto").backend.name == "cpu"
