"""Adapters that PEFT wrote are read, and PEFT reads ours."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.against_peft import load_stock
from finetune.errors import UserError
from finetune.files import read_json
from tests.support import stock, tiny
from tests.support.launch import newest
from tests.support.reference import TOKENS, assert_logits, our_logits, their_logits
from tests.support.serving import exported, one_step
from utils import verify

FILE = "adapter_model.safetensors"


def trained_by_peft(base, folder, frozen="vision", model=None, save=None, **keys):
    """Every trainable tensor is moved, but for those with `frozen` in their names."""
    config = peft.LoraConfig(**({"r": 2, "lora_alpha": 3, "target_modules": ["q_proj"]} | keys))
    model = peft.get_peft_model(model or load_stock(base), config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and not (frozen and frozen in name):
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, **(save or {}))
    return their_logits(model)


def assert_merges(adapter, want, out):
    assert_logits(their_logits(load_stock(exported(out, "hf", "--checkpoint", adapter))), want)
    assert_logits(our_logits(None, adapter), want)


def base_of(zoo, family):
    return zoo.hf(family) if family in tiny.FAMILIES else stock.saved(zoo, family)


TABLES = ["q_proj", "embed_tokens", "lm_head"]
SOME_ROWS = [int(TOKENS[3]), 9, int(TOKENS[0])]
READABLE = {
    "head": ("llama", dict(target_modules=["q_proj", "lm_head"])),
    "tables": ("llama", dict(target_modules=TABLES)),
    "tied tables": ("llama3", dict(target_modules=TABLES, ensure_weight_tying=True)),
    "tables on transformers": ("phi", dict(target_modules=TABLES)),
    "rows": ("llama", dict(trainable_token_indices=SOME_ROWS)),
    "tied rows": ("gemma", dict(trainable_token_indices=SOME_ROWS)),
    "rows of both": (
        "llama",
        dict(trainable_token_indices={"embed_tokens": SOME_ROWS, "lm_head": [4]}),
    ),
    "biases": ("qwen2", dict(bias="lora_only")),
    "idle tower": ("gemma3-vision", {}),
    "pickle": ("llama", dict(save=dict(safe_serialization=False))),
    "experts by name": ("mixtral", dict(target_modules=["q_proj", "w1", "w2", "w3"])),
}


@pytest.mark.parametrize("case", READABLE)
def test_a_valid_adapter_merges_and_can_be_written_again(zoo, tmp_path, case):
    family, keys = READABLE[case]
    base = base_of(zoo, family)
    want = trained_by_peft(base, tmp_path / "adapter", **keys)
    assert_merges(tmp_path / "adapter", want, tmp_path / "hf")
    again = exported(tmp_path / "again", "peft", "--checkpoint", tmp_path / "adapter")
    assert_logits(their_logits(peft.PeftModel.from_pretrained(load_stock(base), again)), want)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model."])
def test_gemma_3s_older_and_text_only_keys_are_read(zoo, tmp_path, prefix):
    adapter = tmp_path / "adapter"
    want = trained_by_peft(zoo.hf("gemma3-vision"), adapter, target_modules=r".*language.*q_proj")
    tensors = load_file(adapter / FILE)
    renamed = {name.replace("model.language_model.", prefix): own for name, own in tensors.items()}
    assert not renamed.keys() & tensors.keys()
    save_file(renamed, adapter / FILE)
    assert_merges(adapter, want, tmp_path / "hf")


@pytest.mark.parametrize(
    "family, keys, message",
    [
        ("gemma3-vision", dict(frozen=None), "also trained a vision or audio tower"),
        ("llama3", dict(target_modules=["lm_head"]), "target_modules trained the embedding and"),
        ("llama", dict(target_modules=TABLES, use_dora=True), "DoRA on the embedding"),
        ("llama", dict(rank_pattern={"q_proj": 4}), "rank_pattern"),
        ("qwen2", dict(lora_bias=True), "lora_bias"),
    ],
)
def test_what_cannot_be_merged_is_named(zoo, tmp_path, family, keys, message):
    trained_by_peft(zoo.hf(family), tmp_path / "adapter", **keys)
    with pytest.raises(UserError, match=message):
        exported(tmp_path / "out", "hf", "--checkpoint", tmp_path / "adapter")


def test_a_pickled_adapter_can_be_given_by_its_file(zoo, tmp_path):
    want = trained_by_peft(zoo.hf(), tmp_path, save=dict(safe_serialization=False))
    assert_logits(our_logits(None, tmp_path / "adapter_model.bin"), want)


@pytest.mark.parametrize("family", ["mixtral", "qwen3-moe-mixed"])
def test_a_base_with_fused_experts_is_read(zoo, tmp_path, family):
    base = tmp_path / "base"
    tiny.random_model(family).save_pretrained(base, save_original_format=False)
    tiny.tokenizer().save_pretrained(base)
    assert any(name.endswith("gate_up_proj") for name in load_file(base / "model.safetensors"))
    want = trained_by_peft(base, tmp_path / "adapter")
    assert_merges(tmp_path / "adapter", want, tmp_path / "hf")


def test_resized_tables_are_named(zoo, tmp_path):
    model = load_stock(zoo.hf())
    model.resize_token_embeddings(tiny.VOCAB + 2, mean_resizing=False)
    trained_by_peft(None, tmp_path / "adapter", model=model, modules_to_save=TABLES[1:])
    with pytest.raises(UserError, match="resized to 333 tokens"):
        exported(tmp_path / "out", "hf", "--checkpoint", tmp_path / "adapter")


@pytest.mark.parametrize(
    "family, keys",
    [
        ("mixtral", dict(lora__dropout=0.1)),
        ("mixtral", dict(lora__targets=["w3"])),
        ("mixtral", dict(lora__targets=["w1", "w3"])),
        ("qwen3-moe-mixed", dict(lora__targets=["wq", "w1"], lora__dropout=0.1)),
    ],
)
def test_peft_loads_our_adapters_on_experts(zoo, tmp_path, family, keys):
    run_dir = one_step(zoo, tmp_path / "run", zoo.hf(family), **keys)
    loaded = peft.PeftModel.from_pretrained(load_stock(zoo.hf(family)), newest(run_dir) / "peft")
    assert_logits(their_logits(loaded), our_logits(None, run_dir))


def test_dora_on_experts_is_warned_of_and_still_verified(zoo, tmp_path, capsys):
    run_dir = one_step(zoo, tmp_path / "run", zoo.hf("mixtral"), lora__dora=True)
    assert "leave the experts out of lora.targets" in capsys.readouterr().err
    adapter = exported(tmp_path / "peft", "peft", "--checkpoint", run_dir)
    assert "PEFT can't load DoRA on experts" in capsys.readouterr().err
    with pytest.raises(ValueError, match="(?i)dora"):
        peft.PeftModel.from_pretrained(load_stock(zoo.hf("mixtral")), adapter)
    assert verify.main(["--checkpoint", str(run_dir), "--batches", "1"]) == 0


@pytest.mark.parametrize(
    "family, keys, warning",
    [
        ("gemma3-vision", {}, None),
        ("llama", dict(lora__dora=True), "vLLM and SGLang refuse DoRA"),
        ("llama", dict(lora__train_embeddings=True), "(modules_to_save). vLLM refuses it"),
        ("gpt_oss", dict(lora__targets=["experts.down_proj"]), "all of an expert's projections"),
    ],
)
def test_export_warns_of_what_servers_will_not_load(zoo, tmp_path, capsys, family, keys, warning):
    run_dir = one_step(zoo, tmp_path / "run", base_of(zoo, family), **keys)
    capsys.readouterr()
    adapter = exported(tmp_path / "peft", "peft", "--checkpoint", run_dir)
    told = capsys.readouterr().err
    assert warning in told if warning else "vLLM" not in told
    assert isinstance(read_json(adapter / "adapter_config.json")["target_modules"], list)
