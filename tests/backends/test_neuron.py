"""What can be checked of AWS's stacks without them: the refusals, and the order of start-up."""

import sys
from types import SimpleNamespace

import pytest

from finetune.backends import detection as devices
from finetune.backends import neuron
from finetune.backends.xla import XLA, XlaRuntime
from finetune.config.parsing import config_from
from finetune.errors import UserError
from finetune.parallel.layout import Layout
from finetune.planning.validation import refuse_images, refuse_what_cannot_run
from model.native.backbone import NativeBackbone
from tests.support.engines import ARGS

NATIVE, LEGACY = (
    {"torch-neuronx": "2.14.3.0.4527", "neuronx-cc": "2.27.1"},
    {"torch-neuronx": "2.9.0.2.12.22436", "torch-xla": "2.9.0"},
)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(packages):
        for name, version in packages.items():
            folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize(
    "stack, packages, message",
    [
        ("neuron", {}, "torch-neuronx is not installed"),
        ("neuron", {"torch-neuronx": "1.0"}, "placeholder"),
        ("neuron", LEGACY, "the one for device: xla"),
        ("neuron", NATIVE | {"torch-xla": "2.9.0"}, "don't mix"),
        ("xla", NATIVE, "the one for device: neuron"),
        (
            "xla",
            {"neuronx-distributed": "0.1"} | LEGACY,
            "neuronx-distributed here is the placeholder",
        ),
    ],
)
def test_a_wrong_install_gets_the_command(install, stack, packages, message):
    install(packages)
    with pytest.raises(UserError, match=message) as refusal:
        neuron.require_packages(stack, "torch-neuronx", *["neuronx-distributed"] * (stack == "xla"))
    assert str(refusal.value).endswith(neuron.INSTALL[stack])


@pytest.mark.parametrize(
    "packages, family, expected",
    [
        (NATIVE, "trn2", "neuron"),
        (LEGACY, "trn2", "xla"),
        ({}, "trn1", "xla"),
        ({}, "trn2", "neuron"),
    ],
)
def test_auto_finds_the_stack(install, monkeypatch, packages, family, expected):
    install(packages)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", family)
    for has_cores in (False, True):
        monkeypatch.setattr(neuron, "has_cores", lambda found=has_cores: found)
        assert devices.detect("auto") == (expected if has_cores else "cpu")


@pytest.mark.parametrize(
    "family, allowed", [("trn1", [1, 2, 8, 32, 64, 96, 128]), ("trn2", [1, 4, 16, 64, 128])]
)
def test_worker_counts(family, allowed):
    for world in range(1, 129):
        if world in allowed:
            neuron.check_worker_count(family, world)
        else:
            with pytest.raises(UserError, match="can't communicate"):
                neuron.check_worker_count(family, world)


def test_ranks_that_would_train_apart_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla.runtime", SimpleNamespace(world_size=lambda: 1))
    with pytest.raises(UserError, match="started 2 ranks, but XLA sees 1"):
        XlaRuntime.check_world(SimpleNamespace(world=2))


def test_the_native_stack_joins_before_it_touches_the_device(install, monkeypatch):
    install(NATIVE)
    calls = []
    monkeypatch.setattr(
        neuron.os, "environ", {"RANK": "1", "WORLD_SIZE": "4", "SHARDTUNE_CACHE": "cache"}
    )
    monkeypatch.setattr(
        neuron,
        "import_module",
        lambda name: calls.append((name, neuron.os.environ["TORCH_NEURONX_NEFF_CACHE_DIR"])),
    )
    monkeypatch.setattr(
        "torch.distributed.init_process_group",
        lambda backend, **_: calls.append(("group", backend)),
    )
    monkeypatch.setattr(
        "torch.distributed.new_group", lambda backend, **_: calls.append(("side group", backend))
    )
    monkeypatch.setattr(
        neuron,
        "torch",
        SimpleNamespace(device=lambda name: calls.append(("device", name)) or "meta"),
    )
    devices.start_runtime("neuron", store=object())
    assert calls == [
        ("torch_neuronx", "cache/neuron"),
        ("group", "neuron"),
        ("side group", "gloo"),
        ("device", "neuron"),
    ]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"parallel__pipeline": 2}, "no parallel.pipeline"),
        ({"parallel__context": 2}, "no parallel.context"),
        ({"quantize": "int8"}, "quantize"),
        ({"lora__enable": False}, "lora.enable"),
        ({"checkpoint": False}, "checkpoint: true"),
    ],
)
def test_what_xla_lacks_is_refused_by_name(zoo, changes, message):
    config = config_from(zoo.config("unused", num_microbatches=2, **changes))
    with pytest.raises(UserError, match=message):
        refuse_what_cannot_run(config, Layout.of(config, 2), NativeBackbone(ARGS), XLA)


@pytest.mark.parametrize("backend", [XLA, neuron.NEURON], ids=["xla", "neuron"])
def test_images_are_refused_by_the_devices_name(zoo, backend):
    config = config_from(zoo.config("unused"))
    refuse_images(SimpleNamespace(config=config, has_images=False), Layout(), backend)
    with pytest.raises(UserError, match=f"Images don't work on device: {backend.name}"):
        refuse_images(SimpleNamespace(config=config, has_images=True), Layout(), backend)
