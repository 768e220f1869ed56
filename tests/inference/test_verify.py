"""The verify command."""

import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from finetune.hub import locate
from tests.support import tiny
from tests.support.launch import newest, run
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
