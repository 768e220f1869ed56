"""A split such as train[:10%]+test -> the records that it takes of each file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from finetune.data.copies import Copy
from finetune.data.hub_names import DatasetName
from finetune.data.reading import count_records
from finetune.errors import BadData, UserError, brief

_FROM_THE_START = re.compile(r"\[[\d_]*:([\d_]+)\]")  # which needs no count of the whole split


@dataclass(frozen=True)
class Slice:
    split: str
    text: str  # what follows the split's name
    instruction: Any  # datasets' ReadInstruction

    def taken_from(self, files: Iterable[Copy]) -> list[Copy]:
        """It asks for no file that lies past its end."""
        if not self.text:
            return list(files)
        end = _FROM_THE_START.fullmatch(self.text)
        counted = []
        total = 0
        for file in files:
            count = count_records(file)
            counted.append((file, total, count))
            total += count
            if end and total >= int(end[1]):
                break
        try:
            (bounds,) = self.instruction.to_absolute({self.split: total})
        except ValueError as error:
            raise BadData(f"{self.split}{self.text}: {brief(error)} Change the slice.") from None
        taken = []
        for file, first, count in counted:
            rows = range(max(bounds.from_ - first, 0), min(bounds.to - first, count))
            if rows:
                taken.append(replace(file, rows=rows))
        return taken


def slices_of(name: DatasetName, key: str) -> list[Slice]:
    from datasets import ReadInstruction

    slices = []
    for part in (name.split or "train").split("+"):
        part = part.strip()
        try:
            instruction = ReadInstruction.from_spec(part)
        except ValueError:
            raise UserError(
                f"{key}: the split of {brief(name)} can't be read. "
                "Write it as train, train[:1000], train[10%:20%] or train+test."
            ) from None
        split = re.split(r"[\[(]", part)[0]
        slices.append(Slice(split, part.removeprefix(split), instruction))
    return slices
