"""Every family against transformers and PEFT, from loading to export."""

import json

import peft
import pytest
import torch
import transformers

from finetune.errors import UserError
from finetune.tokenizer.opening import open_codec
from finetune.weights.native import NativeModel
from model.blueprint import Blueprint
from tests.support import tiny
from tests.support.launch import metric, newest, run_cases
from tests.support.reference import (
    TOKENS,
    assert_logits,
    our_generator,
    our_logits,
    their_eval_loss,
    their_logits,
)
from utils import export


@pytest.fixture(scope="module")
def trained(zoo, tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    run_cases(
        2,
        [
            zoo.config(root / family, zoo.hf(family), optim__lr=2e-2, quiet=True)
            for family in tiny.FAMILIES
        ],
    )
    return root


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_family_from_loading_to_export(zoo, trained, tmp_path, family):
    folder, run_dir = zoo.hf(family), trained / family
    before = their_logits(tiny.load_hf(folder))
    assert_logits(our_logits(folder), before)

    tuned = our_logits(None, run_dir)
    assert (tuned - before).abs().max() > 0.05
    with_adapter = peft.PeftModel.from_pretrained(tiny.load_hf(folder), newest(run_dir) / "peft")
    assert_logits(their_logits(with_adapter), tuned)
    assert_logits(our_logits(None, newest(run_dir) / "peft"), tuned)

    export.main(["--checkpoint", str(run_dir), "--format", "hf", "--out", str(tmp_path / "merged")])
    merged = tiny.load_hf(tmp_path / "merged")
    assert_logits(their_logits(merged), tuned)
    if (
        "qwen" not in family
    ):  # transformers swaps in Qwen's own splitting rule, which the product follows too
        assert their_eval_loss(merged, zoo.eval, tiny.tokenizer()) == pytest.approx(
            metric(run_dir, "eval_loss", "eval")[-1], abs=1e-4
        )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_parameter_count_and_greedy_generation(zoo, family):
    base, reference = NativeModel.open(str(zoo.hf(family))), tiny.load_hf(zoo.hf(family))
    language = [
        p
        for name, p in reference.named_parameters()
        if "vision" not in name and "projector" not in name
    ]
    assert Blueprint(base.backbone, torch.float32, None).counts()[1] == sum(
        p.numel() for p in language
    )

    codec = open_codec(base.files)
    generator = our_generator(zoo.hf(family), None, 20)
    (((ours,),),) = generator.answer_all([TOKENS[:12]])
    padding = list(range(codec.size, tiny.VOCAB))
    theirs = reference.generate(
        torch.tensor(TOKENS[None, :12]), max_new_tokens=20, do_sample=False, suppress_tokens=padding
    )
    assert ours.tokens == theirs[0, 12:].tolist()


@pytest.mark.parametrize(
    "family, pth", [("mistral", False), ("mistral-window", True), ("mixtral", False)]
)
def test_mistral_format_matches_transformers(zoo, family, pth):
    native, twin = zoo.mistral(family, pth=pth)
    assert_logits(our_logits(native), their_logits(tiny.load_hf(twin)))


@pytest.mark.parametrize(
    "shards, embedding_axis, scaled", [(1, 0, False), (2, 1, False), (2, 0, True)]
)
def test_meta_format_matches_transformers(zoo, tmp_path, shards, embedding_axis, scaled):
    scaling = tiny.LLAMA3 | {"original_max_position_embeddings": 8192} if scaled else None
    tiny.random_model(
        "llama",
        vocab_size=512,
        intermediate_size=224,
        rope_scaling=scaling,
        max_position_embeddings=2**17,
    ).save_pretrained(tmp_path / "hf")
    tensors, _ = tiny.native_tensors(tmp_path / "hf")
    for shard in range(shards):
        axis = {"tok_embeddings": embedding_axis, "wo": 1, "w2": 1}
        parts = {
            n: t if t.ndim == 1 else t.chunk(shards, axis.get(n.split(".")[-2], 0))[shard].clone()
            for n, t in tensors.items()
        }
        torch.save(parts | {"rope.freqs": torch.ones(8)}, tmp_path / f"consolidated.{shard:02}.pth")
    params = dict(
        dim=64,
        n_layers=2,
        n_heads=4,
        n_kv_heads=2,
        vocab_size=512,
        multiple_of=32,
        ffn_dim_multiplier=1.3,
        norm_eps=1e-6,
        rope_theta=5e4,
        use_scaled_rope=scaled,
    )
    (tmp_path / "params.json").write_text(json.dumps(params))
    import base64

    (tmp_path / "tokenizer.model").write_text(
        "".join(f"{base64.b64encode(bytes([n])).decode()} {n}\n" for n in range(256))
    )
    want = their_logits(tiny.load_hf(tmp_path / "hf"))
    assert_logits(our_logits(tmp_path), want)
    assert open_codec(NativeModel.open(str(tmp_path)).files).text("hi<|eot_id|>") == [
        256,
        104,
        105,
        265,
    ]
    export.main(["--model", str(tmp_path), "--format", "hf", "--out", str(tmp_path / "out")])
    assert_logits(their_logits(tiny.load_hf(tmp_path / "out")), want)


def test_sharded_hugging_face_files_in_and_out(zoo, tmp_path, monkeypatch):
    model = tiny.random_model("llama")
    model.save_pretrained(tmp_path / "in", max_shard_size="100KB")
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    monkeypatch.setattr("finetune.export.hf.SHARD_BYTES", 150_000)
    export.main(["--model", str(tmp_path / "in"), "--format", "hf", "--out", str(tmp_path / "out")])
    assert all(
        len(list((tmp_path / side).glob("model-*.safetensors"))) > 2 for side in ("in", "out")
    )
    assert_logits(their_logits(tiny.load_hf(tmp_path / "out")), their_logits(model))
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.TEMPLATE
    )
    assert (tmp_path / "out/README.md").exists() and (
        tmp_path / "out/generation_config.json"
    ).exists()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "mamba"}, "architecture mamba is not supported"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "RoPE type dynamic",
        ),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantised \(awq\)"),
        ({"hidden_act": "relu"}, "activation relu"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
        ({"model_type": "falcon", "alibi": True, "head_dim": None}, "alibi"),
        ({"num_hidden_layers": 3}, "layers.2.self_attn.q_proj.weight is missing"),
        ({"num_hidden_layers": 1}, "layers.1.* is not part of the model"),
        ({"intermediate_size": 96}, r"is \[128, 64\], not \[96, 64\]"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_what_we_would_get_wrong_is_refused_by_name(zoo, tmp_path, change, message):
    config = json.loads((zoo.hf() / "config.json").read_text()) | change
    (tmp_path / "config.json").write_text(
        json.dumps({key: value for key, value in config.items() if value is not None})
    )
    (tmp_path / "model.safetensors").symlink_to(zoo.hf() / "model.safetensors")
    with pytest.raises(UserError, match=message):
        _ = NativeModel.open(str(tmp_path)).tensors


@pytest.mark.parametrize(
    "change, message",
    [
        ({"rope_theta": None}, "no rope_theta"),
        ({"model_type": "mamba"}, "mamba"),
        ({"yarn": {"factor": 4}}, "yarn"),
        ({"dim": "x"}, "wrong kind"),
    ],
)
def test_params_that_we_would_get_wrong_are_refused(zoo, tmp_path, change, message):
    params = json.loads((zoo.mistral()[0] / "params.json").read_text())
    (tmp_path / "params.json").write_text(json.dumps(params | change))
    with pytest.raises(UserError, match=message):
        NativeModel.open(str(tmp_path))


def test_a_pickle_that_would_run_code_is_refused(zoo, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "params.json").write_text((zoo.mistral()[0] / "params.json").read_text())
    torch.save({"x": Payload()}, tmp_path / "consolidated.00.pth")
    with pytest.raises(UserError, match="could run code"):
        _ = NativeModel.open(str(tmp_path)).tensors
    assert not (tmp_path / "ran").exists()
