"""The rules for a run's length, steps and learning rate. docs/first-run.md gives their sources."""

import math
from dataclasses import replace

import torch

from finetune.choosing.draft import Draft
from finetune.choosing.survey import Survey
from finetune.config.schema import Config
from finetune.data.dataset import context_length
from finetune.data.sources import Source
from finetune.errors import log
from finetune.planning.planner import blueprint_for
from finetune.weights.base import BaseModel

_SPARE_LENGTH = 1.25  # for held-out rows, and for records that have more tokens to a character
_LENGTH_MULTIPLE = 64
_TEXT_PIECE = 2048

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 500
_FEWEST_TO_HOLD_OUT_FROM = 20

_ENOUGH_UPDATES = 100
_STEP_SIZES = (4, 32)  # in records
_MOST_EPOCHS = 10
_EVALUATIONS = 8

_LORA_RATE = 5e-4  # at this width, and with this alpha
_WIDTH = 2000
_ALPHA = 32
_WIDTH_EXPONENT = 0.78
_LORA_OVER_FULL = 10
_RANKS = (16, 32, 64, 128)


def choose_seq_len(draft: Draft, data: Survey, base: BaseModel) -> None:
    longest = data.longest_conversation
    piece = min(_SPARE_LENGTH * data.text_tokens.max(initial=0), _TEXT_PIECE)
    reason = f"the longest sample has about {longest:,} tokens"
    if piece > _SPARE_LENGTH * longest:
        reason = "longer texts are split" if piece == _TEXT_PIECE else "it holds the longest text"
    length = _LENGTH_MULTIPLE * math.ceil(max(_SPARE_LENGTH * longest, piece) / _LENGTH_MULTIPLE)
    context = base.backbone.max_positions or context_length(base.files)
    if context and length > context:
        length = context
        reason = "the model's whole context"
    draft.choose("seq_len", length, reason)


def choose_held_out(draft: Draft, records: int) -> None:
    if draft.is_given("data.eval_instruct_data", "data.eval_data"):
        draft.drop("data.eval_fraction")
        draft.choose("no_eval", False, "evaluate on your held-out data")
    elif draft.config.no_eval:
        draft.drop("data.eval_fraction")
    elif records < _FEWEST_TO_HOLD_OUT_FROM and not draft.is_given("data.eval_fraction"):
        draft.drop("data.eval_fraction")
        log.warning(
            f"{records} record(s) are too few to hold any out, so nothing will show whether the "
            "model learns. Give more data, or --data.eval_data FILE."
        )
    else:
        share = float(f"{min(_HELD_OUT_SHARE, _MOST_HELD_OUT / records):.1g}")
        reason = f"about {share * records:,.0f} of {records:,} records are held out, to judge by"
        draft.choose("data.eval_fraction", share, reason)


def choose_steps(draft: Draft, records: int, sources: list[Source], devices: int) -> None:
    trained = max(round(records * (1 - draft.config.data.eval_fraction)), 1)
    smallest, largest = _STEP_SIZES
    size = smallest
    while 2 * size <= min(trained / _ENOUGH_UPDATES, largest):
        size *= 2
    reason = f"small enough for {_ENOUGH_UPDATES} updates in few epochs"
    if size == largest:
        reason = "LoRA learns less from larger steps"
    if size < devices:
        size = devices
        reason = "one for each device"
    draft.choose("records_per_step", size, reason)

    in_an_epoch = math.ceil(trained / (draft.config.records_per_step or size))
    epochs = min(math.ceil(_ENOUGH_UPDATES / in_an_epoch), _MOST_EPOCHS)
    if not draft.is_given("max_steps", "num_epochs"):
        if len({source.weight for source in sources}) > 1:
            reason = f"about {epochs} epoch(s), which weighted sources can't be counted in"
            draft.choose("max_steps", epochs * in_an_epoch, reason)
        else:
            draft.choose("num_epochs", epochs, f"about {epochs * in_an_epoch:,} updates")

    config = draft.config
    steps = config.max_steps or (config.num_epochs or epochs) * in_an_epoch
    interval = math.ceil(steps / _EVALUATIONS)
    if config.evaluates:
        draft.choose("eval_freq", interval, "often enough to see overfitting begin")
        reason = "with each evaluation, so that the best step is kept"
        draft.choose("ckpt_freq", draft.config.eval_freq, reason)
    else:
        draft.drop("eval_freq")
        draft.choose("ckpt_freq", interval, "so that a stopped run loses little")


def choose_optimizer(draft: Draft, base: BaseModel) -> None:
    width = base.backbone.dim
    rate = _LORA_RATE * (_WIDTH / width) ** _WIDTH_EXPONENT
    reason = f"for LoRA on a model of width {width:,}"
    if not draft.config.lora.enable:
        rate /= _LORA_OVER_FULL
        reason = f"for every weight of a model of width {width:,}"
    draft.choose("optim.lr", float(f"{rate:.2g}"), reason)
    draft.choose("optim.schedule", "linear", "a short warm-up, and then down to zero")


def adapters_a_rank(config: Config, base: BaseModel) -> int:
    """Their parameters at lora.rank 1."""
    if not config.lora.enable:
        return 0
    at_rank_1 = replace(config, lora=replace(config.lora, rank=1, train_embeddings=False))
    trainable, _ = blueprint_for(at_rank_1, base, torch.float32).counts()
    return trainable


def choose_adapters(draft: Draft, data: Survey, per_rank: int) -> None:
    if not draft.config.lora.enable:
        return
    if not draft.is_given("lora.scaling"):
        draft.choose("lora.alpha", _ALPHA, "fixed, so that optim.lr suits any rank")
    rank = next((rank for rank in _RANKS if rank * per_rank >= data.targets), _RANKS[-1])
    reason = f"{rank * per_rank:,} parameters, for about {data.targets:,} trained tokens"
    draft.choose("lora.rank", rank, reason)
