import random
import re
import sys

import pytest
import yaml

from finetune.config.parsing import config_from, load_config
from finetune.config.schema import keys
from finetune.config.secrets import public_dict
from finetune.data.sources.source import sources_of
from finetune.errors import UserError
from tests.support.launch import ROOT, execute
from tests.support.records import damaged

MINIMAL = "model_id_or_path: m\nrun_dir: r\ndata:\n  data: d\n"


def loaded(tmp_path, text="", *overrides, encoding="utf-8"):
    (tmp_path / "c.yaml").write_bytes((MINIMAL + text).encode(encoding))
    return load_config(tmp_path / "c.yaml", overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_and_overrides(tmp_path, encoding):
    text = "optim:\r\n  lr: 1e-4\r\nmax_steps: 1e3\nno_ckpt: 'false'\n"
    text += "checkpoint: 1\nseed: 010\nwandb:\n"
    config = loaded(tmp_path, text, encoding=encoding)
    assert (config.optim.lr, config.max_steps, config.no_ckpt, config.seed) == (
        1e-4,
        1000,
        False,
        10,
    )
    assert config.checkpoint == 1 and config.checkpoint is not True
    config = loaded(
        tmp_path,
        text,
        "--optim.lr",
        "2e-5",
        "--lora.dora",
        "--run_dir=007",
        "--num_epochs",
        "2",
        "--lora.targets",
        "[q_proj, w2]",
        "--data.columns.prompt",
        "q",
    )
    assert (config.optim.lr, config.lora.dora, config.run_dir, config.max_steps) == (
        2e-5,
        True,
        "007",
        None,
    )
    assert config.lora.projections == ("wq", "w2") and config.data.columns == {"prompt": "q"}
    assert config_from(yaml.safe_load(yaml.safe_dump(public_dict(config)))) == config


@pytest.mark.parametrize(
    "text, message",
    [
        (
            "optim:\n  weight_decy: 1\n",
            "optim.weight_decy is not a config key. Did you mean optim.weight_decay",
        ),
        ("lr: 1\n", "Did you mean optim.lr"),
        ("max_steps: 1.5\n", "max_steps should be a whole number"),
        ("seq_len: 0\n", "seq_len should be at least 2"),
        ("no_ckpt: maybe\n", "true or false"),
        ("quantize: int4\n", "int8 or nf4"),
        ("lora:\n", "lora is empty"),
        ("seed: 1\nseed: 2\n", "line 6: seed is set twice"),
        ("\tseed: 1\n", "line 5"),
        ("max_steps: 1\nnum_epochs: 1\n", "Keep one"),
        ("no_eval: false\n", "needs data.eval_instruct_data"),
        ("lora: {enable: false}\nquantize: nf4\n", "needs lora.enable"),
        ("chat_template_kwargs: {a: !!set {b}}\n", "only values that JSON can write"),
        ("sample_prompts: [Say: hi]\n", "only text, not a dict. Put each entry in quotes"),
        ("lora: {targets: [[wq]]}\n", "lora.targets should hold only text, not a list"),
        ("optim:\n  lr:1\n", "Put a space after the colon"),
        ("  eval_data: &a [*a]\n", "line 5: its aliases"),
        ("seed: !!python/object/apply:os.getpid []\n", "line 5"),
    ],
)
def test_mistakes_name_the_key_or_line(tmp_path, text, message):
    with pytest.raises(UserError, match=f"c.yaml.*{message}"):
        loaded(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "wandb: {key:hunter2}",
        "wandb: {key hunter2hunter2hunter2hunter2hunter2}",
        "wandb:\n  key:hunter2",
        "wandb:\n  offline: true\n    key:hunter2",
        "wandb: {key=hunter2, key=hunter2}",
        "wandb:\n  key: *hunter2",
        "wandb:\n  key: !hunter2",
        "mlflow:\n  tracking_uri:https://me:hunter2@host",
    ],
)
def test_a_mistyped_secret_is_not_shown(tmp_path, text):
    with pytest.raises(UserError) as caught:
        loaded(tmp_path, text)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("level", ["[*a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}]}}"])
def test_aliases_work_until_they_make_the_config_enormous(tmp_path, level):
    def nested(depth):
        levels = ["&a0 {x: 1}"] + [f"&a{n + 1} {level.format(n)}" for n in range(depth)]
        return f"  eval_instruct_data: [{', '.join(levels)}]"

    assert len(loaded(tmp_path, nested(5)).data.eval_instruct_data) == 6
    with pytest.raises(UserError, match="c.yaml, line 5: its aliases"):
        loaded(tmp_path, nested(18))


@pytest.mark.parametrize("attempts", [300, pytest.param(1200, marks=pytest.mark.slow)])
def test_no_config_causes_a_traceback(tmp_path, attempts):
    rng, valid = random.Random(0), public_dict(loaded(tmp_path))
    valid["data"]["data"] = [{"path": str(tmp_path / "c.yaml"), "weight": 2}]
    text, outcomes = yaml.safe_dump(valid).encode(), []
    for attempt in range(attempts):
        at = rng.randrange(len(text))
        scrambled = (
            text[:at]
            + rng.choice(
                [b"\xff", b":", b"- ", b"&a ", b"*a", b"!!int ", b"!!bool ", b"? ", b"{", b"\n"]
            )
            + text[at + rng.randrange(9) :]
        )
        (tmp_path / "f.yaml").write_bytes(
            scrambled if attempt % 2 else yaml.safe_dump(damaged(valid, rng)).encode()
        )
        try:
            outcomes.append(bool(sources_of(load_config(tmp_path / "f.yaml").data)))
        except UserError:
            outcomes.append(False)
    assert attempts / 60 < sum(outcomes) < attempts * 5 / 6


@pytest.mark.parametrize(
    "path", sorted((ROOT / "example_configs").glob("*.yaml")), ids=lambda path: path.name
)
def test_example_configs_load(path):
    assert load_config(path).run_dir.startswith("runs/")


def test_the_reference_lists_every_key_and_command():
    from utils.cli import COMMANDS

    listed = set(re.findall(r"`([\w.-]+)", (ROOT / "docs/reference.md").read_text()))
    assert not ({name for name, _ in keys()} | set(COMMANDS)) - listed


def test_a_config_error_is_one_line_and_does_not_wait_for_torch(tmp_path):
    (tmp_path / "c.yaml").write_text(MINIMAL + "sed: 1\n")
    result = execute(
        [sys.executable, "-X", "importtime", "-m", "finetune.train", tmp_path / "c.yaml"],
        check=False,
    )
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("import time")]
    assert (
        result.returncode == 1
        and line.endswith("Did you mean seed?")
        and "torch._C" not in result.stderr
    )
