"""The words that other trainers put around a record's fields, as our templates."""

from string import Formatter

from finetune.converting.original import Setting, wrong


def column(name: str) -> str:
    return f"{{{name}}}"


def where_filled(name: str, template: str) -> str:
    """Returns a section that is written only where the column has text."""
    return f"{{#{name}}}{template}{{/{name}}}"


def where_empty(name: str, template: str) -> str:
    """Returns a section that is written only where the column is empty or missing."""
    return f"{{^{name}}}{template}{{/{name}}}"


def constant(text: str) -> str:
    """Returns the template that writes this text. Only a brace that was opened closes doubled."""
    template = ""
    open_braces = 0
    for character in text:
        if character == "{":
            open_braces += 1
            character = "{{"
        elif character == "}" and open_braces:
            open_braces -= 1
            character = "}}"
        template += character
    return template


def from_format(python_format: Setting[str], columns: dict[str, str]) -> str:
    """Returns the template for a Python format string. `columns` has each field's column."""
    fields = ", ".join(map(column, columns))
    mistake = wrong(python_format, f"text with no fields but {fields}, and other braces doubled")
    try:
        parts = list(Formatter().parse(python_format.value))
    except ValueError:
        raise mistake from None
    marked = ""  # with a NUL for each field, so that braces are paired across the whole text
    names = []
    for text, field, specification, conversion in parts:
        if "\0" in text or specification or conversion or field not in (*columns, None):
            raise mistake
        marked += text
        if field is not None:
            marked += "\0"
            names.append(columns[field])
    first, *texts = constant(marked).split("\0")
    return first + "".join(column(name) + text for name, text in zip(names, texts, strict=True))


def alpaca(instruction: str, context: str) -> str:
    """Returns Alpaca's prompt format, which a model must see letter for letter."""
    return (
        "Below is an instruction that describes a task"
        + where_filled(context, ", paired with an input that provides further context")
        + ". Write a response that appropriately completes the request.\n\n"
        + f"### Instruction:\n{column(instruction)}\n\n"
        + where_filled(context, f"### Input:\n{column(context)}\n\n")
        + "### Response:\n"
    )
