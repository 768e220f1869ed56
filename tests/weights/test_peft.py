"""Adapters that PEFT wrote are read, and PEFT reads ours."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from finetune import api
from finetune.config.parsing import load_config
from finetune.errors import UserError
from finetune.io.files import read_json, write_json
from tests.support import stock, tiny
from tests.support.against_peft import load_stock
from tests.support.launch import metric, newest, run
from tests.support.reference import TOKENS, assert_logits, our_logits, their_eval_loss, their_logits
from tests.support.serving import exported, one_step, served_prompt, trained_prompt
from utils import verify

FILE = "adapter_model.safetensors"


def trained_by_peft(base, folder, frozen="vision", model=None, save=None, config=None, **keys):
    """Every trainable tensor is moved, but for those with `frozen` in their names."""
    keys = {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj"]} | keys
    config = config or peft.LoraConfig(**keys)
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
    "a head apart from its tied embedding": ("llama3", dict(target_modules=["lm_head"])),
    "tied tables apart": ("llama3", dict(modules_to_save=TABLES[1:])),
    "one of two tied tables": ("llama3", dict(modules_to_save=["embed_tokens"])),
    "tied tables apart on transformers": ("gemma4-moe", dict(modules_to_save=TABLES[1:])),
    "scalings of their own": (
        "llama",
        dict(
            target_modules=["q_proj", "v_proj", "up_proj"],
            rank_pattern={"q_proj": 4},
            alpha_pattern={r"layers\.1\..*up_proj": 11},
            use_rslora=True,
        ),
    ),
    "experts by name": ("mixtral", dict(target_modules=["q_proj", "w1", "w2", "w3"])),
}


@pytest.mark.parametrize("case", READABLE)
@pytest.mark.quick_every(3)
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


BY_PEFT = {
    "a trained tower": ("gemma3-vision", dict(frozen=None)),
    "DoRA on the embedding": ("llama", dict(target_modules=TABLES, use_dora=True)),
    "lora_bias": ("qwen2", dict(lora_bias=True)),
    "olora": ("llama3", dict(init_lora_weights="olora")),
    "pissa": ("phi", dict(init_lora_weights="pissa")),
    "loha": ("mixtral", dict(config=peft.LoHaConfig(r=2, target_modules=["q_proj"]))),
}


@pytest.mark.parametrize("case", BY_PEFT)
@pytest.mark.quick_every(3)
def test_what_is_more_than_lora_is_merged_by_peft(zoo, tmp_path, case):
    family, keys = BY_PEFT[case]
    base = base_of(zoo, family)
    want = trained_by_peft(base, tmp_path / "adapter", **keys)
    assert_merges(tmp_path / "adapter", want, tmp_path / "hf")
    theirs = peft.PeftModel.from_pretrained(load_stock(base), tmp_path / "adapter")
    merged = theirs.merge_and_unload().state_dict()
    torch.testing.assert_close(load_stock(tmp_path / "hf").state_dict(), merged)

    with pytest.raises(UserError, match="merge it with `finetune export --format hf`"):
        one_step(zoo, tmp_path / "run", base, init_from=str(tmp_path / "adapter"))
    one_step(zoo, tmp_path / "advised", tmp_path / "hf")


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(peft_type="PROMPT_TUNING"), "peft_type PROMPT_TUNING can't be merged"),
        (dict(alora_invocation_tokens=[5]), "alora_invocation_tokens can't be merged"),
        (dict(megatron_config={"a": 1}, megatron_core="this"), "megatron_config can't be merged"),
        (dict(task_type="SEQ_CLS"), "task_type is SEQ_CLS"),
        (dict(layer_replication=[[0, 2], [1, 2]]), "has layer_replication, and PEFT can't"),
        (dict(r=3), "has rank 2, and adapter_config.json says 3"),
        (dict(peft_type=None, lora_parameters={"rank": 2}), "adapter of mlx-lm"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_what_cannot_be_merged_is_named(zoo, tmp_path, changes, message):
    trained_by_peft(zoo.hf(), tmp_path / "adapter")
    edit_config(tmp_path / "adapter", **changes)
    with pytest.raises(UserError, match=message):
        exported(tmp_path / "out", "hf", "--checkpoint", tmp_path / "adapter")


def edit_config(adapter, **changes):
    config = read_json(adapter / "adapter_config.json") | changes
    kept = {key: value for key, value in config.items() if value is not None}
    write_json(adapter / "adapter_config.json", kept)


def edit_tensors(adapter, change):
    tensors = change(load_file(adapter / FILE))
    save_file({name: own.contiguous().clone() for name, own in tensors.items()}, adapter / FILE)


def test_keys_that_transformers_renames_are_read(zoo, tmp_path):
    adapter = tmp_path / "adapter"
    want = trained_by_peft(stock.saved(zoo, "nemotron_h"), adapter, target_modules=["in_proj"])
    edit_tensors(
        adapter,
        lambda all: {key.replace(".model.model.", ".model.backbone."): all[key] for key in all},
    )
    assert all(".backbone." in key for key in load_file(adapter / FILE))
    assert_merges(adapter, want, tmp_path / "hf")


@pytest.mark.parametrize("b", [0.0, 0.1])
def test_an_adapter_on_a_projection_that_is_gone_must_be_idle(zoo, tmp_path, b):
    """Early transformers built keys and values also in the layers that share them."""
    adapter = tmp_path / "adapter"
    want = trained_by_peft(
        stock.saved(zoo, "gemma4"), adapter, target_modules=r".*language.*v_proj"
    )
    gone = "base_model.model.model.language_model.layers.3.self_attn.v_proj"
    more = {
        f"{gone}.lora_A.weight": torch.ones(2, 64),
        f"{gone}.lora_B.weight": torch.full((64, 2), b),
    }
    edit_tensors(adapter, lambda tensors: tensors | more)
    if b:
        with pytest.raises(UserError, match="layers.3.self_attn.v_proj.* does not fit"):
            our_logits(None, adapter)
    else:
        assert_merges(adapter, want, tmp_path / "hf")


EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def expert_factors(tensors):
    """Takes each fused adapter out, and yields its key's stem, A (e, r, in) and B (e, out, r)."""
    for key in [key for key in tensors if ".experts." in key and "lora_A" in key]:
        stem = key.removesuffix(".lora_A.weight")
        a = tensors.pop(key).unflatten(0, (4, -1))
        yield stem, a, tensors.pop(f"{stem}.lora_B.weight").unflatten(1, (-1, 4)).permute(2, 0, 1)


def test_fused_experts_from_peft_0_18_are_read(zoo, tmp_path):
    """It took them for (experts, in, out). gate_up_proj shows that, and down_proj is square."""
    adapter = tmp_path / "adapter"
    want = trained_by_peft(stock.saved(zoo, "qwen3_5_moe"), adapter, target_parameters=EXPERTS)
    assert_logits(our_logits(None, adapter), want)

    def swapped(tensors):
        for stem, a, b in expert_factors(tensors):
            tensors[f"{stem}.lora_A.weight"] = b.mT.flatten(0, 1)
            tensors[f"{stem}.lora_B.weight"] = a.permute(2, 1, 0).flatten(1)
        return tensors

    edit_tensors(adapter, swapped)
    edit_config(adapter, peft_version="0.18.1")
    assert_merges(adapter, want, tmp_path / "hf")


@pytest.mark.parametrize("kind", ["nemotron_h", "qwen3_5_moe"])
def test_an_adapter_for_each_expert_is_read(zoo, tmp_path, kind):
    adapter = tmp_path / "adapter"
    first = ["up_proj"] if kind == "nemotron_h" else ["gate_proj", "up_proj"]
    parameters = ["experts.up_proj", EXPERTS[1]] if kind == "nemotron_h" else EXPERTS
    want = trained_by_peft(stock.saved(zoo, kind), adapter, target_parameters=parameters)

    def apart(tensors):
        for stem, a, b in expert_factors(tensors):
            names = first if stem.endswith("base_layer") else ["down_proj"]
            for number, (name, rows) in enumerate(zip(names, b.chunk(len(names), 1), strict=True)):
                for expert in range(4):
                    own = f"{stem.removesuffix('.base_layer')}.{expert}.{name}"
                    # The same product from other factors, so that no two share an A.
                    tensors[f"{own}.lora_A.weight"] = a[expert] * (number + 2)
                    tensors[f"{own}.lora_B.weight"] = rows[expert] / (number + 2)
        return tensors

    edit_tensors(adapter, apart)
    edit_config(adapter, target_parameters=None, target_modules=["q_proj", *first, "down_proj"])
    assert_merges(adapter, want, tmp_path / "hf")


@pytest.mark.parametrize(
    "changes", [dict(lora_alpha=1), dict(target_modules=["q_proj"]), dict(use_rslora=True)], ids=str
)
def test_an_edit_of_our_own_config_is_followed_as_peft_does(zoo, tmp_path, changes):
    run_dir = one_step(zoo, tmp_path / "run")
    adapter = newest(run_dir) / "peft"
    edit_config(adapter, **changes)
    want = their_logits(peft.PeftModel.from_pretrained(load_stock(zoo.hf()), adapter))
    assert (want - our_logits(None, newest(run_dir))).abs().max() > 0.01
    assert_merges(adapter, want, tmp_path / "hf")
    assert verify.main(["--checkpoint", str(adapter), "--batches", "1"]) == 0
    assert verify.main(["--checkpoint", str(run_dir), "--batches", "1"]) == 1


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


@pytest.mark.parametrize("family, rows", [("llama", 340), ("llama3", 325), ("phi3", 340)])
def test_resized_tables_and_their_tokens_are_read(zoo, tmp_path, family, rows):
    base = base_of(zoo, family)
    model = load_stock(base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    adapter = tmp_path / "adapter"
    keys = dict(target_modules=["o_proj"], modules_to_save=TABLES[1:])
    want = trained_by_peft(None, adapter, model=model, **keys)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["stone:"])
    tokenizer.save_pretrained(adapter)
    assert_merges(adapter, want, tmp_path / "hf")
    assert len(tokenizer) - 1 in trained_prompt(None, adapter) == served_prompt(tokenizer)
    assert verify.main(["--checkpoint", str(adapter), "--batches", "1"]) == 0
    with pytest.raises(UserError, match="has tokens that .* lacks, such as stone:"):
        one_step(zoo, tmp_path / "run", base, init_from=str(adapter))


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


def test_dora_on_experts_is_only_merged(zoo, tmp_path, capsys):
    run_dir = one_step(zoo, tmp_path / "run", zoo.hf("mixtral"), lora__dora=True)
    assert "PEFT can't load DoRA on experts" in capsys.readouterr().err
    assert [path.name for path in newest(run_dir).iterdir()] == ["state"]
    with pytest.raises(UserError, match="PEFT can't load DoRA on experts.*--format hf"):
        exported(tmp_path / "peft", "peft", "--checkpoint", run_dir)
    assert_merges(run_dir, our_logits(None, run_dir), tmp_path / "hf")


@pytest.mark.parametrize(
    "family, keys, warning",
    [
        ("gemma3-vision", {}, None),
        ("llama", dict(lora__dora=True), "vLLM and SGLang refuse DoRA"),
        ("llama", dict(lora__train_embeddings=True), "whole tensors. vLLM refuses it"),
        ("nemotron_h", {}, "only if they have a gate projection"),
    ],
)
def test_what_servers_will_not_load_is_said_before_the_work(
    zoo, tmp_path, capsys, family, keys, warning
):
    run_dir = one_step(zoo, tmp_path / "run", base_of(zoo, family), **keys)
    before_training = capsys.readouterr().err
    adapter = exported(tmp_path / "peft", "peft", "--checkpoint", run_dir)
    told = capsys.readouterr()
    for text in (before_training, told.err):
        assert warning in text if warning else "vLLM" not in text
    assert ("--enable-lora" in told.out) == (warning is None)
    assert isinstance(read_json(adapter / "adapter_config.json")["target_modules"], list)


@pytest.mark.parametrize(
    "kind, keys, added, needs_flags",
    [
        ("qwen3_5", dict(lora__targets=["in_proj_qkv"]), "in_proj_z.lora_B", False),
        ("qwen3_5", dict(lora__targets=["in_proj_a"], lora__dora=True), "in_proj_b.lora_B", False),
        ("gpt_oss", dict(lora__targets=["experts.down_proj"]), "experts.base_layer.lora_B", False),
        ("glm4_moe", dict(lora__targets=["experts.down_proj"]), "experts.base_layer.lora_B", True),
    ],
)
def test_a_part_of_a_fused_projection_gets_zeros_for_the_rest(
    zoo, tmp_path, capsys, kind, keys, added, needs_flags
):
    base = stock.saved(zoo, kind)
    run_dir = one_step(zoo, tmp_path / "run", base, **keys)
    adapter = exported(tmp_path / "peft", "peft", "--checkpoint", run_dir)
    zeros = [own for key, own in load_file(adapter / FILE).items() if added in key]
    assert zeros and not any(own.any() for own in zeros)
    loaded = peft.PeftModel.from_pretrained(load_stock(base), adapter)
    assert_logits(their_logits(loaded), our_logits(None, run_dir))
    told = capsys.readouterr().out
    assert ("--enable-mixed-moe-lora-format" in told) == needs_flags
    assert ('"is_3d_lora_weight": true' in told) == needs_flags


GOING_ON = {
    "a projection outside the blocks": ("gemma4", dict(target_modules="all-linear")),
    "a gate of a shared expert": ("qwen3_5_moe", dict(target_modules="all-linear")),
    "fused experts": ("qwen3-moe", dict(target_parameters=EXPERTS, r=20)),
    "the head, and DoRA": ("llama", dict(target_modules=["q_proj", "lm_head"], use_dora=True)),
    "tied tables apart": ("llama3", dict(modules_to_save=[*TABLES[1:], "model.norm"])),
}


@pytest.mark.parametrize("case", GOING_ON)
@pytest.mark.quick_every(3)
def test_a_run_starts_from_all_of_the_adapter(zoo, tmp_path, case):
    family, keys = GOING_ON[case]
    base = base_of(zoo, family)
    adapter = tmp_path / "adapter"
    trained_by_peft(base, adapter, frozen="vis", **keys)

    def loss_of(folder):
        model = peft.PeftModel.from_pretrained(load_stock(base), folder)
        return pytest.approx(their_eval_loss(model, zoo.eval, tiny.tokenizer()), abs=1e-4)

    config = zoo.config(tmp_path / "run", base, init_from=str(adapter), max_steps=1, lora={})
    run(config)
    shutil.move(adapter, tmp_path / "moved")  # the run has all that it needs of it
    run_dir = run(config | {"max_steps": 2})
    losses = metric(run_dir, "eval_loss", "eval")
    assert losses[0] == loss_of(tmp_path / "moved") and losses[-1] != losses[0]
    assert losses[-1] == loss_of(newest(run_dir) / "peft")
    merged = load_stock(exported(tmp_path / "hf", "hf", "--checkpoint", newest(run_dir)))
    assert their_eval_loss(merged, zoo.eval, tiny.tokenizer()) == pytest.approx(
        losses[-1], abs=1e-4
    )


def test_init_writes_what_the_adapter_needs(zoo, tmp_path):
    keys = dict(r=40, target_parameters=EXPERTS, modules_to_save=TABLES[1:])
    trained_by_peft(zoo.hf("qwen3-moe"), tmp_path / "adapter", **keys)
    path = tmp_path / "config.yaml"
    api.init(zoo.hf("qwen3-moe"), zoo.train, path, init_from=str(tmp_path / "adapter"))
    config = load_config(path)
    assert config.backbone == "transformers"
    assert (config.lora.rank, config.lora.train_embeddings) == (40, True)
