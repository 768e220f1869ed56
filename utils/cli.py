"""The `finetune` console script."""

import sys
from importlib import import_module, metadata

from finetune import command
from finetune.errors import UserError, nearest

COMMANDS = {
    "train": "fine-tune a model, or resume a run",
    "evaluate": "score checkpoints beside their base",
    "init": "write a config that suits a model and its data",
    "sweep": "train once for each combination of some settings",
    "validate-data": "check the data, and show what is trained",
    "plan": "estimate memory, steps and epochs",
    "generate": "answer a prompt or a file of them, or chat",
    "export": "write a PEFT adapter, or a merged model",
    "merge-lora": "merge an adapter into its base",
    "verify": "compare logits and loss with transformers",
    "report": "write a run's report.html, or compare runs",
    "extend-model-vocab": "add tokens to a model",
    "reformat-data": "rewrite a file in the messages form",
    "reformat-data-glaive": "the same, under mistral-finetune's name for Glaive data",
}


def _dispatch() -> int | None:
    name = "--help"
    if len(sys.argv) > 1:
        name = sys.argv[1].replace("_", "-")
    if name in ("-h", "--help"):
        print("usage: finetune COMMAND [--help]\n")
        for known, summary in COMMANDS.items():
            print(f"  {known:22}{summary}")
        return 0
    if name == "--version":
        print(metadata.version("shardtune"))
        return 0
    if name not in COMMANDS:
        raise UserError(f"{name} is not a command. {nearest(name, COMMANDS)}")
    sys.argv[:2] = [f"finetune {name}"]
    if name == "train":
        return import_module("finetune.train").main()
    return import_module("utils." + name.replace("-", "_")).main()


def main() -> None:
    command.run(_dispatch)
