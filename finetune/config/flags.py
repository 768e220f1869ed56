"""Config keys as command-line flags."""

from finetune.config.parsing import keys

_USAGE = """usage: torchrun --nproc-per-node N -m finetune.train CONFIG [--key value ...]
       python -m finetune.train CONFIG [--key value ...]

Fine-tunes the model that the YAML file CONFIG describes. Running it again resumes.
Any key can be overridden, as in --optim.lr 1e-4. docs/reference.md explains them:
"""


def help_text() -> str:
    return "\n".join([_USAGE, *(f"  --{name}" for name, _ in keys())])
