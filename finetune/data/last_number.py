"""Finds the last number of a text, in any usual notation, for `answer_regex: last_number`."""

from fractions import Fraction

import regex

LAST_NUMBER = "last_number"
_LONGEST = 100  # characters. A longer number is compared as it is written.
_THOUSANDS = r",|\{,\}"
_DECIMAL = rf"\d{{1,3}}(?:(?:{_THOUSANDS})\d{{3}})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<!\.)\.\d+"
_FRACTION = rf"\\[dt]?frac\{{-?(?:{_DECIMAL})\}}\{{(?:{_DECIMAL})\}}|(?:{_DECIMAL})(?:/\d+)?"
# It is no part of a word, a power or another number. A minus after a bracket subtracts.
NUMBER = regex.compile(
    rf"(?<![A-Za-z\d_^]|\d\.|\^\{{)(?:(?<!\))[-−](?:\\?[$€£])?)?(?:{_FRACTION})", regex.ASCII
)
_ONLY_A_NUMBER = regex.compile(rf"(?s)(?:.*#### *)?[$€£]?{NUMBER.pattern}%?", regex.ASCII)


def is_a_number(reference: str) -> bool:
    """Says whether it is a number, or ends in one after #### as GSM8K's solutions do."""
    return bool(_ONLY_A_NUMBER.fullmatch(reference.strip()))


def value_of(number: str) -> str:
    """Returns a match of NUMBER in a form that equal numbers share."""
    if len(number) > _LONGEST:
        return number
    digits = regex.findall(r"[\d.]+", regex.sub(_THOUSANDS, "", number))
    numerator, denominator = map(Fraction, [*digits, "1"][:2])
    sign = (-1) ** len(regex.findall("[-−]", number))
    return str(sign * numerator / denominator) if denominator else number
