"""The rules for a run's length, steps and learning rate. docs/settings.md gives their sources."""

import math
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from finetune.autoconfig import init_from, rollout_rules
from finetune.autoconfig.draft import Draft
from finetune.autoconfig.survey import Survey
from finetune.batching.prefix_tree import SortedSamples
from finetune.config.schema import Config, with_values
from finetune.config.sections import OptimConfig
from finetune.data.checks import context_length, longest_sample
from finetune.data.columns import holds_preference_pairs
from finetune.data.dataset import Dataset
from finetune.data.record_steps import count_records
from finetune.data.samples import are_classes
from finetune.data.sources.entries import Entry, entries_of
from finetune.data.sources.source import Source, weights_differ
from finetune.errors import log
from finetune.objectives import objective_for
from finetune.objectives.objective import Objective
from finetune.parallel.layout import Layout
from finetune.planning.machine import Machine
from finetune.planning.plan import RecordTokens
from finetune.planning.planner import blueprint_for, busy_tokens
from finetune.tokenizer.codec import Codec
from finetune.weights.base import BaseModel
from finetune.weights.lineage import has_untrained_tokens

Value = TypeVar("Value")
Rule = tuple[Value, str]  # a key's value, and the reason for it

_SPARE_LENGTH = 1.25  # for held-out rows, and for records that have more tokens to a character
_LENGTH_MULTIPLE = 64
_TEXT_PIECES = (2048, 1024, 512, 256)
_GENERAL_SHARE = 0.2  # of the trained tokens

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 500
_FEWEST_TO_HOLD_OUT_FROM = 20

_ENOUGH_UPDATES = 100
_UPDATES_FOR_NEW_TOKENS = 200  # as far as smaller steps give them, and not more epochs
_GLOBAL_BATCH_SIZES = (4, 32)  # in records
_MOST_PER_DEVICE = 64  # records in a step, where several devices need more than those
_RECORDS_MEASURED = 256
_MOST_RATE_GROWTH = 2  # with the square root of such a larger step
# Short answers teach little at a time, so they are repeated until either of these is trained.
_ENOUGH_TARGETS = 16_000
_ENOUGH_RECORDS = 2_100
_UPDATES_OVER_REPEATS = 250  # that larger steps must leave of those epochs
_REPEATS_FOR_DROPOUT = 4
_CLASSIFIER_DROPOUT = 0.4
_EVALUATIONS = 8
_EVALUATIONS_THAT_SAMPLE = 4

_LORA_RATE = 5e-4  # at this width, and with this alpha
_WIDTH = 2000
_ALPHA = 32
_WIDTH_EXPONENT = 0.78
LORA_OVER_FULL = 10
ROW_RATE = 0.05  # of the size of a row's numbers
_SIMPO_BETA = 2.0
_NEW_TOKENS_OVER_OLD = 2  # only beside general data, since more would be forgotten
_RANKS = (16, 32, 64, 128)


def choose_objective(draft: Draft, sources: list[Source]) -> None:
    """Chooses objective.kind before the config is built, as the user's keys may depend on it."""
    if draft.is_given("objective.teacher"):
        draft.choose("objective.kind", "distill", "you gave a teacher")
    elif draft.is_given("objective.rewards", "objective.environment"):
        draft.choose("objective.kind", "grpo", "you gave rewards")
    elif holds_preference_pairs(sources):
        draft.choose("objective.kind", "dpo", "the records have a chosen and a rejected answer")


def choose_sources(
    draft: Draft, data: Survey, sources: list[Source], general: list[Source]
) -> None:
    entries = draft.chosen["data.instruct_data"]
    reason = ""
    if general:
        entries = _mixed(sources, data.tokens_by_source, general)
        reason = "by shares of the tokens, with general text against forgetting"
    if data.conversations:
        draft.choose("data.instruct_data", entries, reason)
    else:
        draft.drop("data.instruct_data")
        draft.choose("data.data", entries, reason)


def _mixed(sources: list[Source], tokens: list[int], general: list[Source]) -> list[dict[str, Any]]:
    weights = [source.weight for source in sources]
    if not weights_differ(sources):
        weights = [float(count) for count in tokens]  # so that each is gone through once
    shares = [(1 - _GENERAL_SHARE) * weight / sum(weights) for weight in weights]
    # Epochs are counted in the heaviest source, which must not be a general one.
    for_general = min(_GENERAL_SHARE, max(shares) / 2) / sum(source.weight for source in general)
    shares += [for_general * source.weight for source in general]
    pairs = zip([*sources, *general], shares, strict=True)
    return [{"path": source.name, "weight": float(f"{share:.3g}")} for source, share in pairs]


def _text_piece(data: Survey) -> int:
    """Returns the length to split texts at. Short pieces give a small corpus more updates."""
    enough = _ENOUGH_UPDATES * _GLOBAL_BATCH_SIZES[0]
    return next((size for size in _TEXT_PIECES if data.records(size) >= enough), _TEXT_PIECES[-1])


def _length_within(tokens: float, base: BaseModel, reason: str) -> Rule[int]:
    length = _LENGTH_MULTIPLE * max(math.ceil(tokens / _LENGTH_MULTIPLE), 1)
    context = base.backbone.max_positions or context_length(base.files)
    if context and length > context:
        return context, "the model's whole context"
    return length, reason


def seq_len_for(data: Survey, base: BaseModel, config: Config) -> Rule[int]:
    longest = data.longest_conversation
    if config.objective.generates:
        room = rollout_rules.room_for_tools(config)
        reason = "for the longest prompt" + (", its tools and any observation" if room else "")
        return _length_within(_SPARE_LENGTH * longest + room, base, reason)
    whole_text = _SPARE_LENGTH * data.text_tokens.max(initial=0)
    piece = min(whole_text, _text_piece(data))
    reason = f"the longest sample has about {longest:,} tokens"
    if piece > _SPARE_LENGTH * longest:
        reason = "longer texts are split" if piece < whole_text else "it holds the longest text"
    return _length_within(max(_SPARE_LENGTH * longest, piece), base, reason)


def seq_len_for_the_longest(
    config: Config, sources: list[Source], base: BaseModel, codec: Codec, strict: bool = True
) -> Rule[int] | None:
    """Tokenizes all the data, and returns a longer seq_len if the survey missed a longer sample."""
    uncut = with_values(config, {"data.too_long": "stop"})
    longest = longest_sample(Dataset.of(sources, uncut, codec, strict).sources)
    if longest <= config.seq_len:
        return None
    return _length_within(
        longest + rollout_rules.room_for_tools(config),
        base,
        f"the longest sample has {longest:,} tokens",
    )


def folders_to_evaluate(
    config: Config, entries: list[Entry], sources: list[Source]
) -> list[dict[str, str]]:
    """Returns data.eval_instruct_data for the training folders that have test files."""
    if config.no_eval or config.data.eval_instruct_data or config.data.eval_data:
        return []
    names = {source.name for source in sources if source.has_held_out_files}
    return [
        {"path": entry.place if isinstance(entry.place, str) else entry.name}
        for entry in entries
        if entry.name in names
    ]


def choose_held_out(draft: Draft, records: int) -> None:
    config = draft.config
    if config.data.eval_instruct_data or config.data.eval_data or config.no_eval:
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


def records_in_an_epoch(config: Config, data: Survey) -> int:
    """Returns an epoch's records, held-out ones included. The heaviest source sets its length."""
    records = data.records(config.seq_len)
    sources = entries_of(config.data, with_eval=False)
    if not weights_differ(sources):
        return records
    weights = [source.weight for source in sources]
    tokens = data.tokens_by_source[weights.index(max(weights))] * sum(weights) / max(weights)
    return math.ceil(records * tokens / sum(data.tokens_by_source))


def repeats_for(data: Dataset | None) -> int:
    """Returns how many epochs the data's answers need, if they are supervised, and few or short."""
    if data is None or data.config.objective.kind != "sft" or not data.train:
        return 1
    records = sum(map(count_records, data.train))
    targets = sum(part.targets for part in data.train)
    enough = math.ceil(min(_ENOUGH_TARGETS / targets, _ENOUGH_RECORDS / records))
    return min(enough, Objective.most_epochs)


def _updates_wanted(base: BaseModel) -> int:
    return _UPDATES_FOR_NEW_TOKENS if has_untrained_tokens(base) else _ENOUGH_UPDATES


def _largest_step(trained: int, repeats: int, base: BaseModel) -> float:
    """Returns the most records in a step that leave enough updates."""
    return max(trained / _updates_wanted(base), trained * repeats / _UPDATES_OVER_REPEATS)


def step_size_for(trained: int, repeats: int, devices: int, base: BaseModel) -> Rule[int]:
    """Returns the global batch size (records_per_step), where an epoch has `trained` records."""
    smallest, largest = _GLOBAL_BATCH_SIZES
    size = smallest
    while 2 * size <= min(_largest_step(trained, repeats, base), largest):
        size *= 2
    reason = f"small enough for {_updates_wanted(base)} updates in few epochs"
    if size == largest:
        reason = "LoRA learns less from larger steps"
    if size < devices:
        size = devices
        reason = "one for each device"
    return size, reason


def tokens_per_record(
    config: Config, surveyed: Survey, data: Dataset | None, base: BaseModel
) -> RecordTokens:
    """Measures an average record on the first ones, or else takes it from the survey."""
    if data is None or not data.train:
        tokens = sum(surveyed.tokens_by_source) / surveyed.records(config.seq_len)
        return RecordTokens(tokens, tokens)
    count = min(_RECORDS_MEASURED, sum(map(count_records, data.train)))
    packs = next(data.steps_of_records(count))
    samples = [sample for pack in packs for sample in pack.samples()]
    shares = config.share_prefixes and base.backbone.shares_prefixes
    records = sum(map(count_records, packs))
    computed = SortedSamples.of(samples, shares).tokens
    return RecordTokens(sum(map(len, samples)) / records, computed / records)


def _feed_devices(
    draft: Draft, largest: float, record_tokens: float, machine: Machine, base: BaseModel
) -> None:
    """Enlarges the chosen step, up to `largest` records, until it keeps every device busy."""
    config = draft.config
    devices = machine.devices
    layout = Layout.of(config, devices)
    static_shapes = config.static_shapes or machine.backend.static_shapes
    backbone = base.backbone
    costs = [backbone.block_cost(layer, None, static_shapes) for layer in range(backbone.n_layers)]
    tokens = busy_tokens(costs, machine.backend, layout)
    busy = tokens * layout.data * layout.pipeline / max(record_tokens, 1)
    wanted = min(busy, _MOST_PER_DEVICE * devices)
    first = size = draft.chosen["records_per_step"]
    while size < wanted and 2 * size <= min(largest, _MOST_PER_DEVICE * devices):
        size *= 2
    if size > first:
        each = f"about {size * record_tokens / devices:,.0f} tokens"
        draft.choose("records_per_step", size, f"{each} for each of {devices} devices")
    if 2 * size > wanted:
        return
    text = (
        f"The data is too small to keep {devices} devices busy. That takes {wanted:,.0f} of "
        f"its records a step, and more than {size} would leave too few updates."
    )
    fewer = math.ceil(devices * size / wanted)
    if 2 * backbone.parameter_count < fewer * machine.capacity:  # its weights, in 16 bits
        text += f" Unless the model needs their memory, --devices {fewer} would be nearly as fast."
    log.warning(text)


def epochs_for(config: Config, steps_in_an_epoch: int, repeats: int) -> Rule[int]:
    most_epochs = objective_for(config).most_epochs
    epochs = min(math.ceil(_ENOUGH_UPDATES / steps_in_an_epoch), most_epochs)
    if repeats > epochs:
        return repeats, f"about {repeats * steps_in_an_epoch:,} updates, as the answers are short"
    return epochs, f"about {epochs * steps_in_an_epoch:,} updates"


def choose_steps(
    draft: Draft, surveyed: Survey, data: Dataset | None, machine: Machine, base: BaseModel
) -> None:
    """Chooses the global batch size, epochs and intervals. `data` is None without a tokenizer."""
    if draft.config.objective.generates:
        _choose_rollout_steps(draft, surveyed, machine)
        return
    repeats = repeats_for(data)
    records = records_in_an_epoch(draft.config, surveyed)
    trained = max(round(records * (1 - draft.config.data.eval_fraction)), 1)
    size, reason = step_size_for(trained, repeats, machine.devices, base)
    draft.choose("records_per_step", size, reason)
    if machine.devices > 1 and not draft.is_given("records_per_step"):
        record_tokens = tokens_per_record(draft.config, surveyed, data, base).computed
        _feed_devices(draft, _largest_step(trained, repeats, base), record_tokens, machine, base)

    in_an_epoch = math.ceil(trained / (draft.config.records_per_step or size))
    epochs, reason = epochs_for(draft.config, in_an_epoch, repeats)
    if not draft.is_given("max_steps", "num_epochs"):
        draft.choose("num_epochs", epochs, reason)

    config = draft.config
    steps = config.max_steps or (config.num_epochs or epochs) * in_an_epoch
    is_repeated = steps >= _REPEATS_FOR_DROPOUT * in_an_epoch
    labels = [part.column("label") for part in data.train] if data else []
    if labels and is_repeated and config.lora.enable and are_classes(np.concatenate(labels)):
        reason = "or a classifier learns its few rows by heart"
        draft.choose("lora.dropout", _CLASSIFIER_DROPOUT, reason)
    _choose_intervals(draft, steps, _EVALUATIONS)


def _choose_rollout_steps(draft: Draft, surveyed: Survey, machine: Machine) -> None:
    backend = machine.backend
    draft.choose(
        "records_per_step", *rollout_rules.step_size_for(draft.config, backend, machine.devices)
    )
    if not draft.is_given("max_steps", "num_epochs"):
        draft.choose(
            "max_steps", *rollout_rules.steps_for(draft.config, backend, surveyed.conversations)
        )
    config = draft.config
    in_an_epoch = math.ceil(surveyed.conversations / (config.records_per_step or 1))
    steps = config.max_steps or (config.num_epochs or 1) * in_an_epoch
    _choose_intervals(draft, steps, _EVALUATIONS_THAT_SAMPLE)


def _choose_intervals(draft: Draft, steps: int, evaluations: int) -> None:
    interval = math.ceil(steps / evaluations)
    if draft.config.evaluates:
        draft.choose("eval_freq", interval, "often enough to see overfitting begin")
        reason = "with each evaluation, so that the best step is kept"
        draft.choose("ckpt_freq", draft.config.eval_freq, reason)
    else:
        draft.drop("eval_freq")
        draft.choose("ckpt_freq", interval, "so that a stopped run loses little")


def learning_rate_for(config: Config, base: BaseModel, has_general_data: bool) -> Rule[float]:
    width = base.backbone.dim
    rate = _LORA_RATE * (_WIDTH / width) ** _WIDTH_EXPONENT
    reason = f"for LoRA on a model of width {width:,}"
    if not config.lora.enable:
        rate /= LORA_OVER_FULL
        reason = f"for every weight of a model of width {width:,}"
    if has_untrained_tokens(base) and has_general_data:
        rate *= _NEW_TOKENS_OVER_OLD
        reason += ", and high, for its new tokens"
    if lowering := objective_for(config).rate_divisor:
        divisor, cause = lowering
        rate /= divisor
        reason += f", and low, since {cause}"
    return float(f"{rate:.2g}"), reason


def choose_optimizer(draft: Draft, base: BaseModel, has_general_data: bool, devices: int) -> None:
    if draft.config.objective.kind == "dpo":
        draft.choose("objective.sft_weight", 1, "or the chosen answers grow less likely too")
    if draft.config.objective.kind == "simpo":
        draft.choose("objective.beta", _SIMPO_BETA, "its rewards are means over tokens, so small")
    rate, reason = learning_rate_for(draft.config, base, has_general_data)
    size = draft.chosen.get("records_per_step", 0)
    if draft.config.objective.generates:
        draft.choose("optim.lr", rate, reason)
        draft.choose("optim.schedule", "constant", "so that the run can be extended at any time")
        draft.choose("optim.weight_decay", 0, "the answers are always new, so none is needed")
        return
    if size > max(_GLOBAL_BATCH_SIZES[1], devices):  # only plenty of data leads to such a step
        growth = min(math.sqrt(size / _GLOBAL_BATCH_SIZES[1]), _MOST_RATE_GROWTH)
        rate = float(f"{growth * rate:.2g}")
        reason += f", times {growth:.2g} for steps of {size:,} records"
    draft.choose("optim.lr", rate, reason)
    draft.choose("optim.schedule", "linear", "a short warm-up, and then down to zero")


def embedding_rate_for(config: Config, base: BaseModel) -> Rule[float] | None:
    """Returns optim.embedding_lr, where lora.train_embeddings says which rows train."""
    setting = config.lora.train_embeddings
    size = base.notes.get("row_size")
    if setting == "new" and size and has_untrained_tokens(base):
        return float(f"{ROW_RATE * size:.2g}"), f"for rows whose numbers are about {size:.2g}"
    if setting is True or (setting and "made_from" in base.notes):
        rate = float(f"{config.optim.lr / LORA_OVER_FULL:.2g}")
        return rate, "as for any weight that is fully trained"
    return None


def choose_embedding_rows(draft: Draft, base: BaseModel) -> None:
    """Chooses which rows of the embedding and the head train, and their optimizer settings."""
    if has_untrained_tokens(base) and draft.config.lora.enable:
        reason = f"the rows of its {len(base.new_tokens):,} new tokens"
        draft.choose("lora.train_embeddings", "new", reason)
    if rule := embedding_rate_for(draft.config, base):
        draft.choose("optim.embedding_lr", *rule)
    lora = draft.config.lora
    if lora.train_embeddings or not lora.enable:
        draft.choose("optim.embedding_weight_decay", 0, "or rare tokens' rows would fade")


def adapter_parameters_per_rank(config: Config, base: BaseModel) -> int:
    """Returns the number of adapter parameters at lora.rank 1."""
    if not config.lora.enable:
        return 0
    lora = replace(config.lora, rank=1, train_embeddings=False)
    at_rank_1 = replace(config, lora=lora, optim=OptimConfig())
    trainable, _ = blueprint_for(at_rank_1, base, torch.float32).counts()
    return trainable


def choose_adapters(draft: Draft, data: Survey, per_rank: int, least_rank: int) -> None:
    """Chooses lora.alpha and lora.rank. `least_rank` is the init_from adapter's rank, or 0."""
    if not draft.config.lora.enable:
        return
    if not draft.is_given("lora.scaling"):
        draft.choose("lora.alpha", _ALPHA, "fixed, so that optim.lr suits any rank")
    rank = next((rank for rank in _RANKS if rank * per_rank >= data.targets), _RANKS[-1])
    reason = f"{rank * per_rank:,} parameters, for about {data.targets:,} trained tokens"
    if draft.config.objective.generates:
        rank, reason = _RANKS[0], "a step of sampled answers teaches little at a time"
    if least_rank > rank:
        rank = least_rank
        reason = init_from.REASON
    draft.choose("lora.rank", rank, reason)
