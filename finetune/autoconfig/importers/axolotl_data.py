"""Imports an Axolotl config's datasets and its chat template."""

from finetune.autoconfig.importers import grpo, images
from finetune.autoconfig.importers.conversion import Conversion, Keys, Reason, shown
from finetune.autoconfig.importers.datasets import (
    EVALUATION,
    TRAINING,
    Dataset,
    alpaca,
    check_roles,
    column,
    constant,
    from_format,
    locate,
    name_column,
    put_data,
    put_held_out_share,
    where_empty,
    where_filled,
)

_CHAT_TYPES = ("chat_template", "chat_template.default", "chat_template.argilla_chat")
_FIELDS = {
    "field_messages": "messages",
    "field_tools": "tools",
    "field_thinking": "reasoning",
    "message_field_role": "role",
    "message_field_content": "content",
}
_PREFERENCE_FIELDS = {"field_chosen": "chosen", "field_rejected": "rejected"}
_IN_A_CHAT = "the prompt has the same words, but is a user's turn if the model has a chat template"


def put_datasets(conversion: Conversion, keys: Keys) -> None:
    on_inputs = keys.switch("train_on_inputs")
    conversion.no_effect(on_inputs, "it applies only to supervised tuning on conversations")
    datasets = []
    for name, key in (("datasets", TRAINING), ("test_datasets", EVALUATION)):
        for entry in keys.sections(name):
            dataset = _dataset(conversion, entry, key)
            datasets.append(dataset)
            if keys.has("processor_type") and dataset.fields_read:
                dataset.other_fields.update(images.FIELDS)
                images.check_folder(conversion, dataset, Keys({}).text("folder"))
            if conversion.is_preference_objective or conversion.objective_kind == "grpo":
                continue
            dataset.train_on_prompts = on_inputs
            if on_inputs.value and entry.raw("type").value in _CHAT_TYPES:
                conversion.differs(on_inputs, "the turns' headers are trained too")
    put_data(conversion, keys.raw("datasets"), datasets)
    put_held_out_share(conversion, keys.number("val_set_size"))
    in_order = keys.switch("curriculum_sampling")
    if in_order.is_given:
        conversion.put("data.instruct.shuffle", not in_order.value, in_order)


def _dataset(conversion: Conversion, entry: Keys, key: str) -> Dataset:
    path = entry.required_text("path")
    split = entry.text("split", "train" if key == TRAINING else "test")
    place = Keys(entry.values | {"data_dir": None}, entry.path)  # Axolotl has no data_dir.
    dataset = locate(conversion, path, split, entry.text("name"), place, key)
    if conversion.objective_kind == "grpo":
        if (kind := entry.raw("type")).value:
            reason = "its transform is not run; write it as a function of one record"
            conversion.unsupported(kind, reason, unless="data.map")
        else:
            grpo.read_prompts(conversion, dataset)
        return dataset
    fields = _FIELDS | (_PREFERENCE_FIELDS if conversion.is_preference_objective else {})
    for theirs, ours in fields.items():
        name_column(conversion, dataset, ours, entry.text(theirs))
    in_a_message = entry.section("message_property_mappings")
    for name in ("role", "content"):
        name_column(conversion, dataset, name, in_a_message.text(name))
    roles = entry.section("roles")
    for role in ("system", "user", "assistant", "tool"):
        check_roles(conversion, role, roles.raw(role), roles.names(role).value)
    _check_template_name(conversion, entry)

    if not isinstance(entry.raw("type").value, dict):
        _read_named_type(conversion, dataset, entry)
        return dataset
    if conversion.is_preference_objective:
        _read_custom_preferences(conversion, dataset, entry.section("type"))
    else:
        _read_custom_type(conversion, dataset, entry.section("type"))
    # The note is the path's, since one for the whole type would hide any unknown key in it.
    conversion.differs(path, _IN_A_CHAT)
    return dataset


def _read_named_type(conversion: Conversion, dataset: Dataset, entry: Keys) -> None:
    kind = entry.text("type")
    conversion.used(kind)
    is_orpo = conversion.objective_kind == "orpo"
    if kind.value in _CHAT_TYPES or (is_orpo and kind.value == "chat_template.argilla"):
        usual = {"messages", "tools", "system", "chat_template_kwargs"}
        if conversion.is_preference_objective:
            usual = {"messages", "chosen", "rejected", *(("prompt", "system") if is_orpo else ())}
        dataset.other_fields |= usual - dataset.columns.keys()
    elif kind.value == "completion":
        name_column(conversion, dataset, "text", entry.text("field", "text"))
    elif kind.value.partition(":")[0] == "alpaca":
        dataset.templates["prompt"] = alpaca("instruction", "input")
        dataset.columns["completion"] = "output"
        has_the_usual_style = kind.value in ("alpaca", "alpaca:instruct")
        other_style = "the prompt is in Alpaca's usual words, and in any chat template of the model"
        conversion.differs(kind, _IN_A_CHAT if has_the_usual_style else other_style)
    elif kind.value:
        conversion.unsupported(kind, f"{shown(kind.value)} is not known; {Reason.SELECTION}")
    else:
        conversion.unsupported(kind, "without it the data is tokens, and shardtune reads text")


def _custom_columns(conversion: Conversion, custom: Keys, *fields: str) -> dict[str, str]:
    """Returns the column for each field of a format, which has the field's name unless given."""
    settings = {field: custom.text(f"field_{field}", field) for field in fields}
    conversion.used(*settings.values())
    return {field: setting.value for field, setting in settings.items()}


def _read_custom_type(conversion: Conversion, dataset: Dataset, custom: Keys) -> None:
    """Builds the prompt's template: the system prompt, then the format with or without input."""
    columns = _custom_columns(conversion, custom, "instruction", "input")
    system = _custom_columns(conversion, custom, "system")
    system_format = custom.text("system_format", "{system}")
    usual_system = custom.text("system_prompt")
    with_input = custom.text("format", "{instruction} {input} ")
    without_input = custom.text("no_input_format", "{instruction} ")
    conversion.used(system_format, usual_system, with_input, without_input)

    prompt = where_filled(system["system"], from_format(system_format, system))
    if usual_system.value:
        text = system_format.value.format(system=usual_system.value)
        prompt += where_empty(system["system"], constant(text))
    prompt += where_filled(columns["input"], from_format(with_input, columns))
    instruction = {"instruction": columns["instruction"]}
    prompt += where_empty(columns["input"], from_format(without_input, instruction))
    dataset.templates["prompt"] = prompt
    name_column(conversion, dataset, "completion", custom.text("field_output", "output"))


def _read_custom_preferences(conversion: Conversion, dataset: Dataset, custom: Keys) -> None:
    columns = _custom_columns(conversion, custom, "prompt", "system")
    prompt_format = custom.text("prompt_format", "{prompt}")
    conversion.used(prompt_format)
    dataset.templates["prompt"] = from_format(prompt_format, columns)
    for side in ("chosen", "rejected"):
        name_column(conversion, dataset, side, custom.text(f"field_{side}", side))
        side_format = custom.text(f"{side}_format", column(side))
        conversion.used(side_format)
        if side_format.value != column(side):
            conversion.unsupported(side_format, "no text is added to an answer; put it in the data")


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
