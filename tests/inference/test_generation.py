"""The generate command, and a run's sample answers."""

import io
import re

import pytest
import transformers

from tests.support import tiny
from tests.support.launch import metric, run
from tests.support.reference import their_eval_loss
from utils import generate


@pytest.mark.extended
def test_smollm2_loss_and_greedy_answer_match_transformers(zoo, tmp_path, capsys):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(3))
    question = "Why is the sky blue?"
    config = zoo.config(
        tmp_path / "run",
        tiny.SMOLLM,
        data={"instruct_data": data, "eval_instruct_data": data},
        max_steps=1,
        seq_len=256,
    )
    run_dir = run(config | {"sample_prompts": [question], "sample_max_tokens": 8})
    model, tokenizer = (
        tiny.load_hf(tiny.SMOLLM),
        transformers.AutoTokenizer.from_pretrained(tiny.SMOLLM),
    )
    loss = their_eval_loss(model, data, tokenizer)
    assert (
        metric(run_dir, "eval_loss", "eval")[0]
        == pytest.approx(loss, abs=1e-4)
        == metric(run_dir)[0]
    )

    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    want = model.generate(**inputs, max_new_tokens=32, do_sample=False)[
        0, inputs["input_ids"].shape[1] :
    ]
    assert metric(run_dir, "answer", "samples")[0] == tokenizer.decode(want[:8])
    capsys.readouterr()
    generate.main(["--model", tiny.SMOLLM, "--prompt", question, "--max_tokens", "32"])
    assert capsys.readouterr().out == tokenizer.decode(want, skip_special_tokens=True) + "\n"


def test_compare_chat_and_sampling(zoo, tmp_path, capsys, monkeypatch):
    history = tiny.chat("green", "lamp")["messages"] + tiny.chat("slow", "north")["messages"]
    data = tiny.write_jsonl(
        tmp_path / "a.jsonl", [{"messages": history}, tiny.chat("slow", "bread")]
    )
    run_dir = run(
        zoo.config(
            tmp_path / "run",
            data={"instruct_data": data},
            no_eval=True,
            max_steps=60,
            optim__lr=2e-2,
        )
    )

    def output(*arguments):
        capsys.readouterr()
        generate.main(["--checkpoint", str(run_dir), "--max_tokens", "12", *arguments])
        return capsys.readouterr().out

    assert re.fullmatch(
        r"> slow\nbase:  (?!bread).*\ntuned: bread\n", output("--prompt", "slow", "--compare"), re.S
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("green\n\nslow\n"))
    assert output() == "lamp\nnorth\n"
    sampled = [output("--prompt", "a", "--temperature", "2", "--seed", seed) for seed in "112"]
    assert sampled[0] == sampled[1] != sampled[2]
