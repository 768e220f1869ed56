"""The rows of tokens that the base never learned train with no setting, and no others do."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from finetune import api
from finetune.errors import UserError
from finetune.weights.opening import open_base
from finetune.weights.untrained import untrained_among
from tests.support import stock, tiny
from tests.support.launch import (
    assert_identical,
    assert_same_run,
    metric,
    newest,
    run,
    run_cases,
    run_file,
    weights,
)
from tests.support.pairs import distill_config, pair_config
from tests.support.reference import assert_logits, our_logits, their_eval_loss, their_logits
from tests.support.untrained import END, START, edited, never_seen
from tests.vocab.texts import extend

MARK = len(tiny.tokenizer())  # `with_a_mark` adds it, in a spare row far from END
EVERY_TOKEN = [*range(MARK + 1), END, MARK]


def with_a_mark(model, folder):
    """Its turns begin with MARK and end with END, and it has learned neither."""
    edited(model, folder, never_seen([END, MARK]))
    tokenizer = tiny.tokenizer().from_pretrained(folder)
    tokenizer.add_tokens(["<|mark|>"], special_tokens=True)
    tokenizer.chat_template = tiny.TEMPLATE.replace("im_start", "mark")
    tokenizer.save_pretrained(folder)
    return folder, tokenizer


def changed_rows(before, after):
    return (before.weight != after.weight).any(1).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    "edit, found",
    [
        (lambda embedding, head: None, set()),
        (never_seen([START, END]), {START, END}),
        (lambda embedding, head: embedding[START].zero_(), {START}),
        (lambda embedding, head: embedding[START].copy_(embedding.mean(0)), {START}),
        (lambda embedding, head: head[END].zero_(), {END}),
        (lambda embedding, head: head[END].copy_(head.mean(0)), {END}),
        (lambda embedding, head: head[END].copy_(head[300] * 1.01), {END}),
        # A chat model never had to write START, and may have learned to read it from zero.
        (lambda embedding, head: head[START].copy_(head[300]), set()),
        (lambda embedding, head: embedding[START].mul_(0.01), set()),
    ],
)
def test_which_rows_are_untrained(zoo, tmp_path, edit, found):
    base = open_base(str(edited(zoo.hf(), tmp_path / "base", edit)))
    assert untrained_among(base, read={START, END}, written={END}) == found


def test_a_real_chat_model_has_learned_its_own_tokens_but_not_all_that_it_reserves():
    base = open_base(tiny.SMOLLM)
    assert untrained_among(base, read={0, START, END}, written={0, START, END}) == set()
    assert untrained_among(base, read={START, END}, written={END, 12}) == {12}


def test_answers_stop_with_no_settings(zoo, tmp_path):
    model = edited(zoo.hf(), tmp_path / "base", never_seen([END]))
    chats = [tiny.chat(chat["messages"][-2]["content"], "stone") for chat in tiny.chats(24)]
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", chats)
    prompt = tiny.tokenizer().apply_chat_template(chats[0]["messages"], return_dict=False)[:-2]

    few = dict(max_steps=30, eval_freq=0, sample_prompts=[])

    def chance_of_stopping(name, **keys):
        result = api.train(model=model, data=data, run_dir=tmp_path / name, **few, **keys)
        tuned = peft.PeftModel.from_pretrained(tiny.load_hf(model), result.checkpoint / "peft")
        return their_logits(tuned, prompt)[-1].softmax(0)[END]

    assert chance_of_stopping("unset") > 0.9
    # Its three copies take as much each.
    assert chance_of_stopping("frozen", lora={"train_embeddings": False}) < 0.26


def test_a_row_of_zeros_may_open_the_samples_of_a_deep_model(zoo, tmp_path):
    model = edited(zoo.hf(num_hidden_layers=12), tmp_path / "base", never_seen([START]))
    assert metric(run(zoo.config(tmp_path / "run", model, max_steps=1)), "grad_norm")[0] < 1000


@pytest.mark.parametrize(
    "family, keys",
    [
        ("llama", {}),
        pytest.param("gemma2", {}, marks=pytest.mark.slow),
        pytest.param("llama3", {"backbone": "transformers"}, marks=pytest.mark.slow),
        pytest.param("llama", {"backbone": "transformers"}, marks=pytest.mark.slow),
        pytest.param("llama", {"quantize": "int8"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_only_those_rows_train_and_they_are_saved(zoo, tmp_path, family, keys):
    model, tokenizer = with_a_mark(zoo.hf(family), tmp_path / "base")
    whole = run(zoo.config(tmp_path / "whole", model, **keys))
    run_cases(1, [zoo.config(tmp_path / "run", model, **keys, stop_after=1, quiet=True)])
    with pytest.raises(UserError, match="lora.train_embeddings was new"):
        run(zoo.config(tmp_path / "run", model, **keys, lora__train_embeddings=False))
    run_dir = run(zoo.config(tmp_path / "run", model, **keys))
    assert_identical(run_dir, whole)

    base, merged = tiny.load_hf(model), tiny.load_hf(api.export(run_dir, tmp_path / "hf"))
    assert changed_rows(base.model.embed_tokens, merged.model.embed_tokens) == [END, MARK]
    assert changed_rows(base.lm_head, merged.lm_head) == [END, MARK]
    loss = metric(run_dir, "eval_loss", "eval")[-1]
    assert their_eval_loss(merged, zoo.eval, tokenizer) == pytest.approx(loss, abs=1e-5)
    want = their_logits(merged, EVERY_TOKEN)
    adapter = newest(run_dir) / "peft"
    assert_logits(our_logits(None, adapter, torch.tensor(EVERY_TOKEN).numpy()), want)
    if "quantize" not in keys:
        adapted = peft.PeftModel.from_pretrained(base, adapter)
        assert_logits(their_logits(adapted, EVERY_TOKEN), want)


def test_the_next_run_takes_the_rows_over_and_may_add_more(zoo, tmp_path):
    model = edited(zoo.hf(), tmp_path / "base", never_seen([0, END]))
    first = run(zoo.config(tmp_path / "a", model))
    with pytest.raises(UserError, match="trained rows of .* Remove lora.train_embeddings"):
        run(zoo.config(tmp_path / "b", model, init_from=str(first), lora__train_embeddings=False))
    same = run(zoo.config(tmp_path / "b", model, init_from=str(first)))
    assert run_file(same)["config"]["optim"]["embedding_lr"] == 3e-4

    template = "<|endoftext|>" + tiny.TEMPLATE
    more = run(zoo.config(tmp_path / "c", model, init_from=str(first), chat_template=template))
    config = json.loads((newest(more) / "peft/adapter_config.json").read_text())
    assert config["trainable_token_indices"]["lm_head"] == [0, END]
    tokenizer = tiny.tokenizer().from_pretrained(model, chat_template=template)
    tuned = tiny.load_hf(api.export(first, tmp_path / "hf"))
    embedding = tuned.model.embed_tokens.weight.data
    embedding[0] = embedding.mean(0)
    want = their_eval_loss(tuned, zoo.eval, tokenizer)
    assert metric(more, "eval_loss", "eval")[0] == pytest.approx(want, abs=1e-5)

    with pytest.raises(UserError, match="chat_template of its own") as refusal:
        run(zoo.config(tmp_path / "d", model, init_from=str(more)))
    for number, words in enumerate(str(refusal.value).split("--chat_template ")[1:]):
        keys = dict(init_from=str(more), chat_template=words.split()[0], max_steps=1)
        used = run_file(run(zoo.config(tmp_path / f"d{number}", model, **keys)))["chat_template"]
        assert used == [template, tiny.TEMPLATE][number]
    assert number == 1


@pytest.mark.slow
def test_added_tokens_train_until_a_later_stage_has_untrained_ones(zoo, tmp_path):
    (tmp_path / "tokens.txt").write_text("green lamp\nslow music")
    model = edited(zoo.hf(), tmp_path / "base", never_seen([0]))
    model = extend(model, tmp_path / "extended", "--add_tokens", tmp_path / "tokens.txt")
    merged = api.export(run(zoo.config(tmp_path / "a", model)), tmp_path / "merged")
    run(zoo.config(tmp_path / "b", merged))
    run(zoo.config(tmp_path / "c", merged, chat_template="<|endoftext|>" + tiny.TEMPLATE))
    found = [run_file(tmp_path / name)["identity"] for name in "abc"]
    assert [own["trained rows"] for own in found] == [[[MARK, MARK + 2]]] * 2 + [[[0, 1]]]
    rates = [own["optim.embedding_lr"] for own in found]
    assert rates == pytest.approx([0.05 / 8, 3e-4, 0.05 / 8], rel=0.05)


def test_a_model_that_knows_its_tokens_trains_no_rows(zoo, tmp_path):
    with pytest.raises(UserError, match="new finds no rows to train"):
        run(zoo.config(tmp_path / "run", lora__train_embeddings="new"))
    assert not [name for name in weights(run(zoo.config(tmp_path / "run"))) if ".rows." in name]


@pytest.mark.parametrize("config", [pair_config, distill_config])
def test_rows_get_the_gradient_that_full_embeddings_give_them(zoo, tmp_path, config):
    model = edited(zoo.hf("gemma2"), tmp_path / "base", never_seen([0, END]))
    keys = dict(max_steps=1, chat_template="<|endoftext|>" + tiny.TEMPLATE)
    rows, tables = (
        config(zoo, tmp_path / str(own), model, **keys, lora__train_embeddings=own)
        for own in (None, True)
    )
    run_cases(1, [rows, tables])
    got, want = (load_file(f"{own['run_dir']}.grads") for own in (rows, tables))
    (name,) = (name for name in got if ".rows." in name)
    assert got[name].abs().amax(1).min() > 1e-4
    torch.testing.assert_close(got[name], want[name.replace(".rows.", ".")][[0, END]])


@pytest.mark.slow
def test_a_hybrid_trains_them(zoo, tmp_path):
    model, tokenizer = with_a_mark(stock.saved(zoo, "lfm2"), tmp_path / "base")
    run_dir = run(zoo.config(tmp_path / "run", model))
    assert run_file(run_dir)["identity"]["trained rows"] == [[END, END + 1], [MARK, MARK + 1]]
    adapted = peft.PeftModel.from_pretrained(tiny.load_hf(model), newest(run_dir) / "peft")
    loss = metric(run_dir, "eval_loss", "eval")[-1]
    assert their_eval_loss(adapted, zoo.eval, tokenizer) == pytest.approx(loss, abs=1e-4)


@pytest.mark.slow
def test_every_layout_trains_them_as_one_process_does(zoo, tmp_path):
    """Tensor ranks hold one row each of the first two models, and one rank none of the third's."""
    models = [with_a_mark(zoo.hf(name), tmp_path / name)[0] for name in ("llama", "llama3")]
    models.append(edited(zoo.hf(), tmp_path / "one", never_seen([END])))
    layouts = [{"reshard": True}, {"replicate": 2}, {"tensor": 2}, {"pipeline": 2}, {"context": 2}]
    keys = dict(records_per_step=4, epsilon=1e-6)
    alone = [zoo.config(f"{model}-alone", model, **keys) for model in models]
    spread = [
        zoo.config(f"{model}-{number}", model, parallel=layout, **keys)
        for model in models
        for number, layout in enumerate(layouts)
    ]
    run_cases(1, alone)
    run_cases(2, spread)
    for config in spread:
        assert_same_run(config["run_dir"], f"{config['model_id_or_path']}-alone", 1e-4)
