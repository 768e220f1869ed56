"""The datasets and the chat template of an Axolotl config."""

from finetune.converting import leftovers, sources
from finetune.converting.conversion import Conversion
from finetune.converting.original import Keys, shown
from finetune.converting.sources import EVALUATION, TRAINING, Dataset

_CHATS = ("chat_template", "chat_template.default", "chat_template.argilla_chat")
_FIELDS = {
    "field_messages": "messages",
    "field_tools": "tools",
    "field_thinking": "reasoning",
    "message_field_role": "role",
    "message_field_content": "content",
}
_PAIR_FIELDS = {"field_chosen": "chosen", "field_rejected": "rejected"}
_CUSTOM_FIELDS = {
    "field_system": "system",
    "field_instruction": "prompt",
    "field_prompt": "prompt",
    "field_input": "input",
    "field_output": "completion",
}
_REWORDED = "the prompt is written by the model's chat template, and not in this type's own words"


def put_datasets(conversion: Conversion, keys: Keys) -> None:
    training = [_dataset(conversion, entry, TRAINING) for entry in keys.sections("datasets")]
    held_out = [_dataset(conversion, entry, EVALUATION) for entry in keys.sections("test_datasets")]
    sources.put_data(conversion, keys.raw("datasets"), training, held_out)
    sources.put_held_out_share(conversion, keys.number("val_set_size"))
    in_order = keys.switch("curriculum_sampling")
    if in_order.is_given:
        conversion.put("data.instruct.shuffle", not in_order.value, in_order)


def _dataset(conversion: Conversion, entry: Keys, key: str) -> Dataset:
    path = entry.required_text("path")
    split = entry.text("split", "train")
    dataset = sources.locate(conversion, path, split, entry.text("name"), entry, key)
    fields = dict(_FIELDS)
    if conversion.value("objective.kind") in ("dpo", "orpo", "simpo"):
        fields |= _PAIR_FIELDS
    _name_columns(conversion, dataset, entry, fields)
    in_a_message = entry.section("message_property_mappings")
    _name_columns(conversion, dataset, in_a_message, {"role": "role", "content": "content"})
    roles = entry.section("roles")
    for role in ("system", "user", "assistant", "tool"):
        sources.check_roles(conversion, role, roles.raw(role), roles.names(role).value)
    _check_template_name(conversion, entry)

    kind = entry.raw("type")
    if isinstance(kind.value, dict):
        custom = entry.section("type")
        _name_columns(conversion, dataset, custom, fields | _CUSTOM_FIELDS)
        for name in custom.values:
            if str(name).endswith("format"):
                reason = "no text is added around the fields; put it in the data"
                conversion.unsupported(custom.raw(name), reason)
    else:
        _check_type(conversion, dataset, entry)
    return dataset


def _name_columns(
    conversion: Conversion, dataset: Dataset, keys: Keys, fields: dict[str, str]
) -> None:
    for theirs, ours in fields.items():
        dataset.name_column(conversion, ours, keys.text(theirs))


def _check_type(conversion: Conversion, dataset: Dataset, entry: Keys) -> None:
    kind = entry.text("type")
    conversion.used(kind)
    is_preference = conversion.value("objective.kind") == "orpo"
    if kind.value in _CHATS or (is_preference and kind.value == "chat_template.argilla"):
        return
    if kind.value == "completion":
        dataset.name_column(conversion, "text", entry.text("field"))
    elif kind.value.partition(":")[0] == "alpaca":
        conversion.differs(kind, _REWORDED)
    elif kind.value:
        conversion.unsupported(kind, f"{shown(kind.value)} is not known; {leftovers.SELECTION}")
    else:
        conversion.unsupported(kind, "without it the data is tokens, and shardtune reads text")


def put_template(conversion: Conversion, keys: Keys) -> None:
    conversion.copy_if_given("chat_template", keys.text("chat_template_jinja"))
    conversion.copy_if_given("chat_template_kwargs", keys.raw("chat_template_kwargs"))
    _check_template_name(conversion, keys)
    uses_mistral = keys.switch("tokenizer_use_mistral_common")
    if uses_mistral.is_given:
        conversion.put("tokenizer", "mistral" if uses_mistral.value else "hf", uses_mistral)
    for name in ("bos_token", "eos_token", "unk_token"):
        token = keys.section("special_tokens").raw(name)
        if token.is_given:
            conversion.differs(token, "the tokenizer's own special tokens are used")


def _check_template_name(conversion: Conversion, keys: Keys) -> None:
    name = keys.text("chat_template", "tokenizer_default")
    if name.value in ("tokenizer_default", "jinja") or conversion.value("chat_template"):
        conversion.used(name)
    else:
        reason = f"the model's own template is used. If that is not {shown(name.value)}"
        conversion.differs(name, f"{reason}, set chat_template")
