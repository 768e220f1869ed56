"""One file, trained by TRL's own script and by its conversion."""

from unittest import mock

import pytest
import yaml

from finetune.config.parsing import read_keys
from tests.support import tiny
from tests.support.launch import metric, run
from utils import init

# TRL finds the answers by these marks.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def trained_by_trl(path):
    """The rows that it logs. Its last checkpoint has not yet the last evaluation."""
    from trl import SFTTrainer
    from trl.scripts import sft

    arguments = sft.make_parser().parse_args_and_config(["--config", str(path), "--use_cpu"])
    spy = {"autospec": True, "side_effect": SFTTrainer.save_model}
    with mock.patch.object(SFTTrainer, "save_model", **spy) as save:
        sft.main(*arguments)
    return save.call_args.args[0].state.log_history


@pytest.mark.slow
def test_a_converted_config_takes_trls_steps_to_trls_loss(tmp_path, monkeypatch):
    model = tmp_path / "model"
    tiny.random_model("llama").save_pretrained(model)
    tiny.tokenizer().save_pretrained(model)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "data").mkdir()
    tiny.write_jsonl(tmp_path / "data/train.jsonl", tiny.chats(250))
    tiny.write_jsonl(tmp_path / "data/test.jsonl", tiny.chats(200, seed=1))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    original = {
        "model_name_or_path": str(model),
        "dataset_name": str(tmp_path / "data"),
        "output_dir": str(tmp_path / "theirs"),
        "use_peft": True,
        "assistant_only_loss": True,
        "learning_rate": 3e-3,
        "warmup_steps": 5,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 3,
        "eval_strategy": "epoch",
        "eval_on_start": True,
        "logging_steps": 1,
        "bf16": False,
    }
    path = tmp_path / "trl.yaml"
    path.write_text(yaml.safe_dump(original))
    flags = ["--out", str(tmp_path / "ours.yaml"), "--run_dir", str(tmp_path / "ours")]
    assert init.main(["--from", str(path), *flags]) == 0

    ours = run(read_keys(tmp_path / "ours.yaml"))
    history = trained_by_trl(path)

    rates = [row["learning_rate"] for row in history if "learning_rate" in row]
    assert metric(ours, "lr") == pytest.approx(rates)
    their_losses = [row["eval_loss"] for row in history if "eval_loss" in row]
    our_losses = metric(ours, "eval_loss", "eval")
    print(f"{len(rates)} steps. TRL: {their_losses}. Ours: {our_losses}")
    assert their_losses[-1] < 0.9 * their_losses[0], "too little is learned to tell runs apart"
    assert our_losses[0] == pytest.approx(their_losses[0], rel=1e-3)
    assert our_losses == pytest.approx(their_losses, rel=0.02)
