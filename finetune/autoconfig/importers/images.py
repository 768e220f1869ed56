"""Converts where another trainer finds a record's images, and whether it trains the tower."""

import os
from typing import Any

from finetune.autoconfig.importers.conversion import Conversion, Setting, shown
from finetune.autoconfig.importers.datasets import Dataset, local_files_of, sample_of
from finetune.io.image_sources import is_url
from model.lora import ALL_LINEAR

FIELDS = ("images", "image")  # that TRL and Axolotl read
WHOLE_TOWER = "lora.vision adapts every linear layer of the vision tower and its projector"
NEVER_IN_FULL = "the vision tower and its projector are never fully trained; see lora.vision"


def _values_in(conversion: Conversion, dataset: Dataset) -> list[Any]:
    """Returns the images of the first records, as they are written."""
    names = [dataset.columns["images"]] if "images" in dataset.columns else FIELDS
    records = [record for _, record in sample_of(conversion, dataset) if isinstance(record, dict)]
    values = [record[name] for record in records for name in names if record.get(name)]
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def has_images(conversion: Conversion, dataset: Dataset) -> bool:
    """Says whether the first records have a column of images. Remote ones are not read."""
    return bool(_values_in(conversion, dataset))


def check_folder(conversion: Conversion, dataset: Dataset, folder: Setting[str]) -> None:
    """Refuses paths that lead elsewhere from the data file than from the original's `folder`."""
    conversion.used(folder)
    if conversion.draft.is_given("data.map"):
        return
    files = local_files_of(conversion, dataset)
    texts = [value for value in _values_in(conversion, dataset) if isinstance(value, str)]
    paths = [text for text in texts if not is_url(text) and not text.startswith("data:")]
    for path in paths:
        ours = os.path.join(files[0].parent, path)
        theirs = os.path.join(folder.value, path)
        is_found_by_both = os.path.realpath(ours) == os.path.realpath(theirs)
        if not is_found_by_both and (os.path.exists(theirs) or not os.path.exists(ours)):
            reason = (
                f"an image's path starts at its data file here, and not at "
                f"{shown(folder.value) or 'the working folder'}. Move that file there, or make "
                "the paths absolute"
            )
            conversion.unsupported(folder if folder.is_given else dataset.origin, reason)
            return


def put_tower(conversion: Conversion, origin: Setting[Any], targets: Setting[Any]) -> None:
    """Converts a run in which the tower is treated as any other part, as by PEFT's `targets`."""
    if not conversion.value("lora.enable"):
        conversion.unsupported(origin, NEVER_IN_FULL)
    elif conversion.value("lora.targets") == ALL_LINEAR:
        conversion.put("lora.vision", True, reason="the original's adapters reach the tower too")
    elif not conversion.draft.is_given("lora.vision"):
        reason = f"the tower stays frozen, even if it has layers of these names; {WHOLE_TOWER}"
        conversion.differs(targets, reason)
