"""Merging, exporting and extending the vocabulary."""

import http.server
import json
import shlex
import shutil
import subprocess
import threading

import numpy as np
import peft
import pytest
import torch
import transformers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from safetensors.torch import load_file, save_file

from finetune.errors import UserError
from finetune.io import hub
from finetune.io.files import file_digest
from finetune.weights.opening import open_base
from finetune.weights.record import config_changes, record_of
from tests.support import tiny
from tests.support.conversations import CHAT, TOOL_CHAT, TOOLS
from tests.support.launch import assert_same_tensors, metric, newest, run
from tests.support.reference import assert_logits, our_logits, their_eval_loss, their_logits
from tests.support.serving import exported
from utils import extend_model_vocab, merge_lora


def merge(base, adapter, out, *more):
    merge_lora.main(
        [
            "--initial_model_ckpt",
            str(base),
            "--lora_ckpt",
            str(adapter),
            "--dump_ckpt",
            str(out),
            *more,
        ]
    )
    return out


def extend(old, new, *more):
    extend_model_vocab.main(
        ["--original_model_ckpt", str(old), "--extended_model_ckpt", str(new), *map(str, more)]
    )
    return new


@pytest.mark.parametrize("family", ["mistral-window", "mixtral"])
def test_a_mistral_format_run_in_every_format(zoo, tmp_path, family):
    native, twin = zoo.mistral(family)
    run_dir = run(zoo.config(tmp_path / "run", native, optim__lr=2e-2))
    tuned = our_logits(None, run_dir)
    adapter = exported(tmp_path / "peft", "peft", "--checkpoint", run_dir)
    assert_logits(their_logits(peft.PeftModel.from_pretrained(tiny.load_hf(twin), adapter)), tuned)
    assert_logits(
        their_logits(tiny.load_hf(exported(tmp_path / "hf", "hf", "--checkpoint", run_dir))), tuned
    )

    want, params = tiny.native_tensors(tmp_path / "hf")
    folder = exported(tmp_path / "mistral", "mistral", "--checkpoint", run_dir)
    assert json.loads((folder / "params.json").read_text()) == params
    file = merge(
        native / "consolidated.safetensors",
        newest(run_dir) / "consolidated/lora.safetensors",
        tmp_path / "m.safetensors",
    )
    for path in (
        file,
        folder / "consolidated.safetensors",
        merge(native, run_dir, tmp_path / "m") / "consolidated.safetensors",
    ):
        assert_same_tensors(load_file(path), want, 1e-6)

    # mistral-inference merges an adapter with a scaling of 2, whatever the run's was.
    served = newest(run_dir) / "consolidated"
    assert json.loads((served / "params.json").read_text())["lora"]["scaling"] == 2
    lora = load_file(served / "lora.safetensors")
    theirs = load_file(native / "consolidated.safetensors")
    for module in {name.rpartition(".lora_")[0] for name in lora}:
        update = 2 * lora[f"{module}.lora_B.weight"] @ lora[f"{module}.lora_A.weight"]
        theirs[f"{module}.weight"] = theirs[f"{module}.weight"] + update
    assert_same_tensors(theirs, want, 1e-6)
    file = merge(native, served, tmp_path / "scaled.safetensors", "--scaling", "1.5")
    assert_same_tensors(load_file(file), want, 1e-6)


def test_a_mistral_folder_without_a_tokenizer_is_refused_with_a_remedy(zoo, tmp_path):
    base = shutil.copytree(zoo.mistral()[0], tmp_path / "base")
    run_dir = run(zoo.config(tmp_path / "earlier", base, max_steps=1))
    (base / "tokenizer.model.v3").unlink()  # as earlier releases let a run have it
    exported(tmp_path / "hf", "hf", "--checkpoint", run_dir)
    with pytest.raises(UserError, match="has no tokenizer"):
        exported(tmp_path / "converted", "hf", "--model", base)
    with pytest.raises(UserError, match="has no tokenizer") as raised:
        run(zoo.config(tmp_path / "run", base))
    subprocess.run(shlex.split(str(raised.value).partition("run: ")[2]), check=True)
    run(zoo.config(run_dir, base, max_steps=2))


def test_an_unknown_key_in_params_is_refused_and_removing_it_changes_no_base(zoo, tmp_path):
    base = shutil.copytree(zoo.mistral()[0], tmp_path / "base")
    params = json.loads((base / "params.json").read_text())
    record = record_of(open_base(str(base)), str(base), "auto")
    record["config"] = params | {"logit_scale": 0.5}  # as earlier releases let a run have it
    assert not config_changes(record, open_base(str(base)))
    (base / "params.json").write_text(json.dumps(record["config"]))
    with pytest.raises(UserError, match="params.json has unknown key.*logit_scale"):
        open_base(str(base))


@pytest.mark.parametrize(
    "name, size",
    [(tiny.V3, 32768), pytest.param("tekken_240718.json", 131072, marks=pytest.mark.slow)],
)
def test_a_converted_tokenizer_gives_mistral_commons_tokens(zoo, tmp_path, name, size):
    tensors, params = tiny.native_tensors(zoo.hf("mistral", vocab_size=size))
    save_file(tensors, tmp_path / "consolidated.safetensors")
    (tmp_path / "params.json").write_text(json.dumps(params))
    shutil.copy(tiny.mistral_file(name), tmp_path)
    converted = transformers.AutoTokenizer.from_pretrained(
        exported(tmp_path / "hf", "hf", "--model", tmp_path)
    )
    library = MistralTokenizer.from_file(tiny.mistral_file(name))
    # A Jinja template can't parse a JSON result, as mistral-common does before v7.
    plain_results = [
        message | {"content": "snow"} if message["role"] == "tool" else message
        for message in TOOL_CHAT
    ]
    for messages, tools in ((CHAT[:4], None), (plain_results[:-1], TOOLS)):
        want = library.encode_chat_completion(
            ChatCompletionRequest(messages=messages, tools=tools)
        ).tokens
        assert (
            converted.apply_chat_template(messages, tools=tools, add_generation_prompt=True)[
                "input_ids"
            ]
            == want
        )


def test_an_old_mistral_finetune_adapter_with_norms(zoo, tmp_path):
    native, twin = zoo.mistral(pth=True)
    base = torch.load(native / "consolidated.00.pth")
    adapter = {"layers.1.ffn_norm.weight": torch.randn(64).bfloat16()}
    want = base | {name: tensor.float() for name, tensor in adapter.items()}
    for name in ("layers.0.attention.wq", "layers.1.attention.wk", "layers.0.feed_forward.w2"):
        rows, columns = base[f"{name}.weight"].shape
        a, b = torch.randn(2, columns).bfloat16() / 8, torch.randn(rows, 2).bfloat16() / 8
        adapter |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        want[f"{name}.weight"] = base[f"{name}.weight"] + 3 * b.float() @ a.float()
    saved = tmp_path / "run/checkpoints/checkpoint_000100/consolidated"
    saved.mkdir(parents=True)
    save_file(adapter, saved / "lora.safetensors")
    bare = shutil.copy(native / "consolidated.00.pth", tmp_path)
    with pytest.raises(UserError, match="does not record its scaling"):
        merge(bare, saved / "lora.safetensors", tmp_path / "a.safetensors")
    assert_same_tensors(
        load_file(
            merge(bare, saved / "lora.safetensors", tmp_path / "a.safetensors", "--scaling", "3")
        ),
        want,
        1e-6,
    )

    (saved / "params.json").write_text(
        json.dumps({"lora": {"enable": True, "rank": 2, "scaling": 3.0}})
    )
    source = "--checkpoint", tmp_path / "run", "--model", native
    assert_same_tensors(
        tiny.native_tensors(exported(tmp_path / "hf", "hf", *source))[0], want, 1e-6
    )
    with_adapter = peft.PeftModel.from_pretrained(
        tiny.load_hf(twin), exported(tmp_path / "peft", "peft", *source)
    )
    assert_logits(their_logits(with_adapter), their_logits(tiny.load_hf(tmp_path / "hf")))


def test_an_adapter_that_peft_wrote_merges(zoo, tmp_path):
    config = peft.LoraConfig(
        r=4,
        lora_alpha=3,
        use_rslora=True,
        target_modules=["query_key_value"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(tiny.load_hf(zoo.hf("falcon-40b")), config)
    model.save_pretrained(tmp_path / "adapter")
    assert_logits(
        their_logits(
            tiny.load_hf(exported(tmp_path / "hf", "hf", "--checkpoint", tmp_path / "adapter"))
        ),
        their_logits(model),
    )


def test_refusals_leave_inputs_and_outputs_alone(zoo, tmp_path):
    run_dir, weights = run(zoo.config(tmp_path / "run")), zoo.hf() / "model.safetensors"
    other = shutil.copytree(zoo.hf(), tmp_path / "other")
    save_file(
        {name: tensor * 1.1 for name, tensor in load_file(weights).items()},
        other / "model.safetensors",
    )
    before = file_digest(weights)
    for attempt, message in (
        (lambda: merge(weights, run_dir, weights), "already exists"),
        (lambda: merge(other, newest(run_dir) / "peft", tmp_path / "out"), "has other weights"),
        (
            lambda: exported(tmp_path / "out", "hf", "--checkpoint", run_dir, "--model", other),
            "has other weights",
        ),
        (
            lambda: exported(tmp_path / "out", "mistral", "--model", zoo.hf("llama3")),
            "can't express this model's RoPE scaling",
        ),
        (lambda: exported(tmp_path / "out", "mistral", "--model", zoo.hf("qwen2")), "qkv_bias"),
        (
            lambda: exported(tmp_path / "out", "gguf", "--model", zoo.hf("falcon")),
            "can't express this falcon",
        ),
        (
            lambda: exported(tmp_path / "out", "gguf", "--model", zoo.hf("gemma3-vision")),
            "query scale",
        ),
        (lambda: exported(tmp_path / "out", "peft", "--model", zoo.hf()), "needs --checkpoint"),
        (lambda: extend(zoo.mistral()[0], tmp_path / "out"), "Only a 32,000-token"),
    ):
        with pytest.raises(UserError, match=message):
            attempt()
        assert not list(tmp_path.glob("*out*"))
    assert file_digest(weights) == before


def test_a_tied_hugging_face_model_converts_to_mistrals_format(zoo, tmp_path):
    folder = zoo.hf("llama-tied-deep")
    want = tiny.native_tensors(folder)[0]
    got = load_file(
        exported(tmp_path / "out", "mistral", "--model", folder) / "consolidated.safetensors"
    )
    assert_same_tensors(got, want | {"output.weight": want["tok_embeddings.weight"]}, 0)


@pytest.mark.parametrize("pth", [False, True])
def test_extension_to_v3(zoo, tmp_path, capsys, pth):
    old, twin = zoo.mistral(vocab_size=32000, pth=pth)
    data = {
        "instruct_data": tiny.write_jsonl(
            tmp_path / "tools.jsonl", [{"messages": TOOL_CHAT, "tools": TOOLS}]
        ),
        "on_error": "skip",
    }
    settings = dict(data=data, no_eval=True, seq_len=512, max_steps=1)
    with pytest.raises(
        UserError,
        match=f"finetune extend-model-vocab --original_model_ckpt {old} "
        f"--extended_model_ckpt {old}-extended",
    ):
        run(zoo.config(tmp_path / "run", old, **settings))

    new, again = extend(old, tmp_path / "new"), extend(old, tmp_path / "again")
    assert file_digest(new / "consolidated.safetensors") == file_digest(
        again / "consolidated.safetensors"
    )
    v1, v3 = (
        MistralTokenizer.from_file(path).instruct_tokenizer.tokenizer
        for path in (old / "tokenizer.model", new / "tokenizer.model.v3")
    )
    moved = [v3._model.piece_to_id(v1.id_to_piece(token)) for token in range(32000)]
    text = "The old tokens keep their logits."
    logits = our_logits(new, tokens=np.array(v3.encode(text, True, False)))
    assert_logits(logits[:, moved], their_logits(tiny.load_hf(twin), v1.encode(text, True, False)))
    assert (logits[:, 3:771].max(1).values < logits.quantile(0.7, dim=1)).all()

    run(zoo.config(tmp_path / "run", new, **settings, lora__train_embeddings=False))
    assert "[TOOL_CALLS]" in (err := capsys.readouterr().err) and "Remove that key" in err
    run(zoo.config(tmp_path / "rows", new, **settings))
    assert "untrained" not in capsys.readouterr().err
    before, after = (
        load_file(path / "consolidated.safetensors")
        for path in (new, merge(new, tmp_path / "rows", tmp_path / "m"))
    )
    assert (before["output.weight"] != after["output.weight"]).any(1).nonzero()[
        :, 0
    ].tolist() == list(range(3, 771))


@pytest.mark.parametrize("family", ["llama", "llama3"])
def test_added_tokens_train_and_survive_export(zoo, tmp_path, family):
    words = [
        "<a>",
        "<b>",
        "<c>",
        "<d>",
        "<e>",
        "<f>",
        "<g>",
        "<h>",
        "river stone",
    ]  # more than the table has spare rows for
    (tmp_path / "tokens.txt").write_text("\ufeff" + "\r\n".join([*words, "", "<a>"]))
    new, first = (
        extend(zoo.hf(family), tmp_path / "new", "--add_tokens", tmp_path / "tokens.txt"),
        len(tiny.tokenizer()),
    )
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(new), tiny.load_hf(new)
    assert (
        tokenizer.convert_tokens_to_ids(words) == list(range(first, first + 9))
        and model.config.vocab_size == first + 9
    )
    assert_logits(
        their_logits(model)[:, :first], their_logits(tiny.load_hf(zoo.hf(family)))[:, :first]
    )

    data = tiny.write_jsonl(tmp_path / "a.jsonl", [tiny.chat("<a> lamp", "<f> river stone")])
    run_dir = run(
        zoo.config(
            tmp_path / "run",
            new,
            data={"instruct_data": data, "eval_instruct_data": data},
            lora__train_embeddings="new",
        )
    )
    merged = tiny.load_hf(exported(tmp_path / "hf", "hf", "--checkpoint", run_dir))
    changed = (merged.lm_head.weight != model.lm_head.weight).any(1).nonzero()[:, 0]
    assert changed.tolist() == list(range(first, first + 9))
    for served in (merged, peft.PeftModel.from_pretrained(model, newest(run_dir) / "peft")):
        assert their_eval_loss(served, data, tokenizer) == pytest.approx(
            metric(run_dir, "eval_loss", "eval")[-1], abs=1e-5
        )


def test_a_base_model_taught_to_chat_learns_its_tokens_and_is_exported_ready_to_serve(
    zoo, tmp_path, capsys
):
    model = shutil.copytree(zoo.hf(), tmp_path / "base")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][1] = 0
    save_file(tensors, model / "model.safetensors")
    (model / "generation_config.json").write_text('{"eos_token_id": 0}')
    (model / "chat_template.jinja").rename(tmp_path / "chatml.jinja")
    with pytest.raises(UserError, match="no chat template"):
        run(zoo.config(tmp_path / "run", model))
    run(zoo.config(tmp_path / "run", model, chat_template=str(tmp_path / "chatml.jinja")))
    assert "uses <|im_start|>, which the model never learned" in capsys.readouterr().out
    out = exported(tmp_path / "hf", "hf", "--checkpoint", tmp_path / "run")
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tiny.TEMPLATE
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [0, 2]


def test_a_repository_with_both_formats_gives_one_copy(tmp_path):
    listing = [
        "config.json",
        "params.json",
        "consolidated.safetensors",
        "model-1-of-2.safetensors",
        "model-2-of-2.safetensors",
        "pytorch_model.bin",
        "original/model.safetensors",
    ]
    assert hub.choose_files("a/b", tmp_path, listing, on_hub=True).weights == (
        "model-1-of-2.safetensors",
        "model-2-of-2.safetensors",
    )


@pytest.mark.parametrize(
    "answer, message",
    [
        ("GatedRepo", "is gated. Accept its terms"),
        ("RepoNotFound", "Check the spelling"),
        (None, "could not be downloaded"),
    ],
)
def test_hub_failures_say_what_to_do(tmp_path, monkeypatch, answer, message):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", answer)
            self.end_headers()

        do_HEAD = do_GET

    server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for setting in ("constants.ENDPOINT", "hf_api.api.endpoint"):
        monkeypatch.setattr(f"huggingface_hub.{setting}", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    if answer is None:
        server.shutdown()
        server.server_close()
    with pytest.raises(UserError, match=message):
        hub.locate("owner/model")
    server.shutdown()


def test_a_v3_tokenizer_beside_a_v1_model_is_refused(zoo, tmp_path):
    model = shutil.copytree(zoo.mistral(vocab_size=32000)[0], tmp_path / "model")
    shutil.copy(tiny.mistral_file(tiny.V3), model)
    with pytest.raises(
        UserError,
        match="has 32,768 tokens, and the model 32,000. Run `finetune extend-model",
    ):
        run(zoo.config(tmp_path / "run", model))
    run(zoo.config(tmp_path / "run", extend(model, tmp_path / "extended")))


def test_an_added_token_can_end_a_turn_and_is_known_to_be_untrained(zoo, tmp_path, capsys):
    (tmp_path / "tokens.txt").write_text("<|end|>")
    new = extend(zoo.hf(), tmp_path / "new", "--add_tokens", tmp_path / "tokens.txt")
    run(zoo.config(tmp_path / "run", new, chat_template=tiny.TEMPLATE.replace("im_end", "end")))
    assert "uses <|end|>, which the model never learned" in capsys.readouterr().out
    out = exported(tmp_path / "hf", "hf", "--checkpoint", tmp_path / "run")
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [
        2,
        len(tiny.tokenizer()),
    ]


def test_a_merged_mistral_folder_keeps_the_template_it_was_tuned_with(zoo, tmp_path):
    first = run(
        zoo.config(tmp_path / "run", zoo.mistral()[0], chat_template=tiny.TEMPLATE, seq_len=256)
    )
    merged = exported(tmp_path / "merged", "mistral", "--checkpoint", first)
    second = run(zoo.config(tmp_path / "again", merged, seq_len=256))
    assert metric(second, "eval_loss", "eval")[0] == pytest.approx(
        metric(first, "eval_loss", "eval")[-1], abs=1e-4
    )
    out = exported(tmp_path / "hf", "hf", "--checkpoint", second)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tiny.TEMPLATE


def test_an_export_holds_only_the_tokenizer_that_was_trained_with(zoo, tmp_path):
    model = shutil.copytree(zoo.hf(), tmp_path / "model")
    shutil.copy(tiny.mistral_file("tekken_240718.json"), model / "tekken.json")
    assert not (exported(tmp_path / "hf", "hf", "--model", model) / "tekken.json").exists()
    assert (exported(tmp_path / "mistral", "mistral", "--model", model) / "tekken.json").exists()


def test_adapters_that_would_merge_wrongly_are_refused(zoo, tmp_path):
    parts = {"A": torch.ones(2, 64), "B": torch.ones(64, 2)}
    save_file(
        {f"layers.0.feed_forward.w1.lora_{n}.weight": t for n, t in parts.items()},
        tmp_path / "lora.safetensors",
    )
    (tmp_path / "params.json").write_text(json.dumps({"rope_theta": 1e4, "lora": {"scaling": 2}}))
    with pytest.raises(UserError, match="trained with rope_theta 10000"):
        merge(zoo.mistral()[0], tmp_path / "lora.safetensors", tmp_path / "out")


def test_shards_of_two_saves_are_refused(zoo, tmp_path):
    model = shutil.copytree(zoo.hf(), tmp_path / "model")
    shutil.copy(
        (model / "model.safetensors").rename(model / "model-1-of-1.safetensors"),
        model / "model-1-of-2.safetensors",
    )
    with pytest.raises(UserError, match="holds some tensors twice"):
        exported(tmp_path / "out", "hf", "--model", model)


def test_mistral_small_3_keeps_its_own_head_when_tying_is_not_stated(zoo, tmp_path):
    model = shutil.copytree(zoo.hf("mistral3-vision"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    del config["tie_word_embeddings"]
    (model / "config.json").write_text(json.dumps(config))
    assert_logits(our_logits(model), their_logits(tiny.load_hf(model)))
