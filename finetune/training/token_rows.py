"""Which rows of the embedding and the head train beside the adapters, and at what rate."""

from dataclasses import replace
from typing import Any

import numpy as np

from finetune.autoconfig.rules import LORA_OVER_FULL, ROW_RATE
from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.errors import UserError, log
from finetune.planning.planner import rows_by_config
from finetune.weights.base import BaseModel
from finetune.weights.lineage import has_untrained_tokens
from finetune.weights.untrained import row_size, untrained_among
from model.rows import Rows

ROWS_KEY = "trained rows"  # in a run's identity
_NAMED_TOKENS = 8


def rows_to_begin(
    config: Config, base: BaseModel, data: Dataset, inherited: Rows
) -> tuple[Config, Rows]:
    """Returns a new run's completed config and rows. `inherited` are those init_from trained."""
    setting = config.lora.train_embeddings
    if not config.lora.enable or setting is True:
        return config, rows_by_config(config, base)
    untrained = _untrained_in(data, base) - set(inherited)
    names = [text for text, token in data.special_used().items() if token in untrained]
    named = ", ".join(names[:_NAMED_TOKENS])
    if setting is False:
        if untrained:
            log.warning(
                f"The data uses {named}, whose rows are untrained, and lora.train_embeddings: "
                "false leaves them so. The model may never write them. Remove that key."
            )
        return config, Rows()

    if _is_freshly_extended(base):
        untrained |= set(base.new_tokens) - set(inherited)
    # The rate that untrained rows need would undo what an earlier stage taught the added ones.
    added = base.new_tokens if setting or not untrained else ()
    rows = Rows.of([*untrained, *inherited, *added])
    if not rows:
        if setting:
            raise UserError(
                f"lora.train_embeddings: new finds no rows to train: {base.files.name} is not from "
                "`finetune extend-model-vocab`, and the data uses no untrained token. "
                "Use true to train every row."
            )
        return config, rows
    if setting is None:
        rate = config.optim.lr / LORA_OVER_FULL
        if untrained:
            rate = ROW_RATE * row_size(base)
        config = _training_rows(config, float(f"{rate:.2g}"), weight_decay=0.0)
    cause = f"The data uses {named}, which the model never learned. " if named else ""
    log.info(
        f"{cause}{len(rows):,} row(s) of the embedding and the head train too. "
        "PEFT loads such an adapter. For other servers, export the merged model."
    )
    return config, rows


def rows_to_resume(config: Config, base: BaseModel, stored: dict[str, Any]) -> tuple[Config, Rows]:
    """Returns the config and rows in a run's `stored` identity, or else those of its setting."""
    if config.lora.enable and config.lora.train_embeddings is None:
        if stored.get("lora.train_embeddings") != "new":
            return config, Rows()
        config = _training_rows(
            config, stored.get("optim.embedding_lr"), stored.get("optim.embedding_weight_decay")
        )
    if config.lora.train_embeddings == "new" and ROWS_KEY in stored:
        return config, Rows.from_bounds(stored[ROWS_KEY])
    return config, rows_by_config(config, base)


def _training_rows(config: Config, rate: float | None, weight_decay: float | None) -> Config:
    return replace(
        config,
        lora=replace(config.lora, train_embeddings="new"),
        optim=replace(config.optim, embedding_lr=rate, embedding_weight_decay=weight_decay),
    )


def _is_freshly_extended(base: BaseModel) -> bool:
    """Returns whether new tokens are untrained. Mistral's v3 extension records no stages."""
    return has_untrained_tokens(base) or "made_from" not in base.notes


def _untrained_in(data: Dataset, base: BaseModel) -> set[int]:
    """Returns the untrained added tokens in the data. Ordinary tokens were learned from text."""
    is_read, is_written = np.zeros((2, base.backbone.vocab_size), bool)
    for part in data.train:
        for row in part.rows:
            sample = part.cache.sample(row)
            is_read[sample.inputs[sample.inputs >= 0]] = True
            is_written[sample.ids[sample.loss_mask]] = True
    added = data.special_used().values()
    read = {token for token in added if is_read[token]}
    written = {token for token in added if is_written[token]}
    untrained = untrained_among(base, read, written)
    if _is_freshly_extended(base):
        untrained |= (read | written) & set(base.new_tokens)
    return untrained
