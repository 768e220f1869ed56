"""The verify command."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune.io.hub import locate
from tests.support import stock, tiny
from tests.support.launch import newest, run
from tests.support.serving import exported, one_step
from utils import export, verify


@pytest.mark.slow
def test_verify_passes_on_smollm2_and_fails_with_two_norms_swapped(tmp_path, capsys):
    assert verify.main(["--model", tiny.SMOLLM, "--batches", "3"]) == 0
    assert (
        len(re.findall(r"largest \S+ mean \S+  loss error \S+  ok", capsys.readouterr().out)) == 3
    )
    copy = shutil.copytree(locate(tiny.SMOLLM).folder, tmp_path / "copy")
    tensors = load_file(copy / "model.safetensors")
    first, second = (f"model.layers.{layer}.input_layernorm.weight" for layer in (11, 12))
    save_file(
        tensors | {first: tensors[second], second: tensors[first]}, copy / "model.safetensors"
    )
    assert verify.main(["--model", str(copy), "--baseline", tiny.SMOLLM, "--batches", "2"]) == 1


@pytest.mark.parametrize("kind", ["hf", "mistral", "quantised"])
@pytest.mark.quick_every(3)
def test_verify_with_an_adapter_and_against_exports(zoo, tmp_path, kind):
    model = zoo.mistral()[0] if kind == "mistral" else zoo.hf("gemma2")
    run_dir = str(
        run(zoo.config(tmp_path / "run", model, quantize="int8" if kind == "quantised" else None))
    )
    source = ["--checkpoint", run_dir, "--data", zoo.eval, "--batches", "2"]
    for dtype in ("float32", "bfloat16"):
        export.main(
            [
                "--checkpoint",
                run_dir,
                "--format",
                "hf",
                "--out",
                str(tmp_path / dtype),
                "--dtype",
                dtype,
            ]
        )
        assert verify.main([*source, "--baseline", str(tmp_path / dtype)]) == 0
        assert verify.main([*source, "--dtype", dtype]) == 0
    assert verify.main([*source, "--baseline", str(model)]) == 1
    assert kind != "hf" or verify.main([*source, "--baseline", str(newest(run_dir) / "peft")]) == 0


def test_an_effect_below_the_tolerance_cannot_pass_for_the_untouched_base(zoo, tmp_path, capsys):
    base = zoo.hf("llama", torch.bfloat16)
    run_dir = one_step(zoo, tmp_path / "run", base, optim__lr=1e-4)
    source = ["--checkpoint", str(run_dir), "--batches", "2", "--baseline"]
    assert verify.main([*source, str(base)]) == 1
    told = capsys.readouterr().out
    assert "has 0.0% of what training added" in told and "Passed" not in told
    out = exported(tmp_path / "hf", "hf", "--checkpoint", run_dir, "--dtype", "float32")
    assert verify.main([*source, str(out)]) == 0
    assert verify.main(["--checkpoint", str(out), "--batches", "1", "--baseline", str(out)]) == 0


@pytest.mark.parametrize("family", ["mixtral", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def test_a_rounded_export_with_experts_passes_unless_one_is_wrong(zoo, tmp_path, capsys, family):
    base = zoo.hf(family) if family in tiny.FAMILIES else stock.saved(zoo, family)
    run_dir = one_step(zoo, tmp_path / "run", base)
    out = exported(tmp_path / "hf", "hf", "--checkpoint", run_dir, "--dtype", "bfloat16")
    arguments = ["--checkpoint", str(run_dir), "--batches", "5", "--baseline", str(out)]
    assert verify.main(arguments) == 0
    assert "may have gone to other experts" in capsys.readouterr().out

    tensors = load_file(out / "model.safetensors")
    name = max(name for name in tensors if ".experts." in name)
    save_file(tensors | {name: -tensors[name]}, out / "model.safetensors")
    assert verify.main(arguments) == 1
    assert "FAILED" in capsys.readouterr().out
