"""The README.md of an export."""

import html
import re

from finetune.errors import printable
from finetune.hub import ModelFiles

_MARKDOWN = re.compile(r"[\\`*_\[\]()#!|~${}@:]")
_CARD = """---
library_name: transformers
pipeline_tag: text-generation
{base_model}tags:
- shardtune
---

# {name}

Written by shardtune from {name}. The base model's licence applies.
"""


def _as_text(name: str) -> str:
    one_line = " ".join(printable(name).split())
    return html.escape(_MARKDOWN.sub(r"\\\g<0>", one_line), quote=False)


def model_card(files: ModelFiles) -> str:
    if files.on_hub:
        base_model = f"base_model: {files.name}\n"
        return _CARD.format(base_model=base_model, name=_as_text(files.name))
    return _CARD.format(base_model="", name=_as_text(files.folder.name))
