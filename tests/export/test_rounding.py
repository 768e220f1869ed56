"""An export in 16 bits keeps an update that is smaller than their step."""

import gguf
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune.weights.rounding import StochasticRounding
from tests.support import tiny
from tests.support.launch import newest, run
from tests.support.serving import exported
from utils import merge_lora, verify

WEIGHTS = "model.safetensors"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [1.0, -3.0, 0.01])
def test_a_value_goes_to_a_neighbour_and_is_right_on_average(dtype, value):
    low = torch.tensor(value, dtype=dtype)
    high = torch.nextafter(low, 2 * low)
    between = (0.9 * low.double() + 0.1 * high.double()).float().expand(400, 500)
    got = StochasticRounding("a").to(between, dtype)
    assert set(got.unique().tolist()) == {low.item(), high.item()}
    assert (got == high).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert not torch.equal(got, StochasticRounding("b").to(between, dtype))
    exact = torch.tensor([0.0, value, torch.inf, -torch.inf] * 99).to(dtype)
    assert torch.equal(StochasticRounding("a").to(exact.float(), dtype), exact)


class Small:
    """A run on a bfloat16 base, most of whose updates the nearest value would undo."""

    def __init__(self, zoo, root, **keys):
        self.base = zoo.hf("llama", torch.bfloat16, hidden_size=128, intermediate_size=512)
        self.run_dir = run(zoo.config(root / "run", self.base, dtype="float32", **keys))
        self.before = load_file(self.base / WEIGHTS)
        folder = exported(root / "exact", "hf", "--checkpoint", self.run_dir, "--dtype", "float32")
        self.exact = load_file(folder / WEIGHTS)

    def kept(self, tensors):
        """The share of the update that they have."""
        moved = whole = 0
        for name, tensor in tensors.items():
            update = self.exact[name] - self.before[name].float()
            moved += ((tensor.float() - self.before[name].float()) * update).sum()
            whole += update.square().sum()
        return (moved / whole).item()

    @property
    def nearest(self):
        return {name: tensor.bfloat16() for name, tensor in self.exact.items()}


@pytest.fixture(scope="module")
def small(zoo, tmp_path_factory):
    return Small(zoo, tmp_path_factory.mktemp("small"), optim__lr=2e-4)


def test_a_merge_keeps_the_update_and_repeats(small, tmp_path):
    out = exported(tmp_path / "hf", "hf", "--checkpoint", small.run_dir)
    got = load_file(out / WEIGHTS)
    assert {tensor.dtype for tensor in got.values()} == {torch.bfloat16}
    assert small.kept(small.nearest) < 0.8
    assert small.kept(got) == pytest.approx(1, abs=0.02)

    adapter = newest(small.run_dir) / "peft"
    assert {own.dtype for own in load_file(adapter / "adapter_model.safetensors").values()} == {
        torch.bfloat16
    }
    arguments = ["--initial_model_ckpt", small.base, "--lora_ckpt", adapter, "--dump_ckpt"]
    for name in ("first", "second"):
        merge_lora.main([*map(str, arguments), str(tmp_path / name)])
    assert (tmp_path / "first" / WEIGHTS).read_bytes() == (
        tmp_path / "second" / WEIGHTS
    ).read_bytes()
    want = peft.PeftModel.from_pretrained(tiny.load_hf(small.base), adapter).merge_and_unload()
    for name, tensor in load_file(tmp_path / "first" / WEIGHTS).items():
        # Rounded once, to a neighbour of the sum in float32.
        torch.testing.assert_close(tensor.float(), want.state_dict()[name], rtol=2**-7, atol=1e-8)


@pytest.mark.parametrize("dtype, tolerance", [("bf16", 0.03), ("f16", 0.01)])
def test_gguf_keeps_it(small, tmp_path, dtype, tolerance):
    out = exported(tmp_path / "m.gguf", "gguf", "--checkpoint", small.run_dir, "--dtype", dtype)
    names = {"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "down_proj"}
    got = {}
    for tensor in gguf.GGUFReader(out).tensors:
        _, layer, kind, *_ = [*tensor.name.split("."), ""]
        if kind in names:
            values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            got[f"model.layers.{layer}.mlp.{names[kind]}.weight"] = values
    assert len(got) == 6 and small.kept(got) == pytest.approx(1, abs=tolerance)


def test_whole_weights_keep_it(zoo, tmp_path):
    full = Small(zoo, tmp_path / "full", lora={"enable": False}, optim__lr=2e-5)
    assert full.kept(full.nearest) < 0.5
    assert full.kept(load_file(newest(full.run_dir) / "hf" / WEIGHTS)) == pytest.approx(1, abs=0.03)

    tables = Small(zoo, tmp_path / "tables", lora__train_embeddings=True, optim__lr=2e-5)
    saved = load_file(newest(tables.run_dir) / "peft/adapter_model.safetensors")
    head = saved["base_model.model.lm_head.weight"]
    assert tables.kept({"lm_head.weight": head}) == pytest.approx(1, abs=0.06)


def test_verify_sees_a_merge_that_lost_some_on_the_held_out_rows(zoo, tmp_path, capsys):
    small = Small(zoo, tmp_path, optim__lr=2e-3)
    out = exported(tmp_path / "hf", "hf", "--checkpoint", small.run_dir)
    arguments = ["--checkpoint", str(small.run_dir), "--baseline", str(out)]
    assert verify.main(arguments) == 0
    assert "On 7 of the 7 samples that" in capsys.readouterr().out
    save_file(small.nearest, out / WEIGHTS, {"format": "pt"})
    assert verify.main(arguments) == 1
    assert f"has {small.kept(small.nearest):.1%} of what training added" in capsys.readouterr().out
