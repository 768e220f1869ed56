"""A tool for the model. It parses what the model wrote, and never hands that to eval."""

import operator
import re

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculator(expression: str) -> str:
    """Adds, subtracts or multiplies two whole numbers.

    Args:
        expression: Such as 2 * 3.
    """
    parts = re.fullmatch(r" *(\d+) *([-+*]) *(\d+) *", expression)
    if not parts:
        raise ValueError("Give two whole numbers, with +, - or * between them.")
    return str(_OPERATIONS[parts[2]](int(parts[1]), int(parts[3])))
