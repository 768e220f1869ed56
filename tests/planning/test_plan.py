"""The plan command."""

import json
import re

from tests.support.launch import config_file
from utils import plan


def test_plan_needs_only_the_config_and_its_advice_fits(zoo, tmp_path, capsys):
    sizes = dict(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
    )
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "rope_theta": 5e5, **sizes})
    )
    path = str(
        config_file(
            zoo.config(
                tmp_path / "run",
                tmp_path,
                device="auto",
                seq_len=4096,
                checkpoint=False,
                lora__rank=16,
            )
        )
    )

    def planned(*arguments):
        status = plan.main([path, *arguments])
        return status, capsys.readouterr().out

    status, out = planned("--memory", "16")
    assert (
        status == 1
        and "41,943,040 trainable of 8,072,204,288" in out
        and re.search(r"frozen weights +14.96 GiB", out)
    )
    assert "checkpoint: true, quantize: nf4" in out
    assert planned("--memory", "16", "--checkpoint", "true", "--quantize", "nf4")[0] == 0
    blocks = [
        int(
            re.search(
                r"(\d+) blocks recomputed", planned("--memory", size, "--checkpoint", "auto")[1]
            )[1]
        )
        for size in ("80", "32", "16")
    ]
    assert 0 == blocks[0] < blocks[1] < blocks[2] == 32
    status, out = planned(
        "--memory", "40", "--devices", "8", "--seq_len", "131072", "--checkpoint", "true"
    )
    assert status == 1 and re.search("Recommended layout: .*parallel.(context|tensor)", out)
