"""A model's lineage, in its shardtune.json, and retokenizing across a vocabulary extension."""

from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import numpy as np

from finetune.errors import MissingFile, UserError
from finetune.io.files import write_json
from finetune.io.hub import NOTES_FILE
from finetune.weights.base import BaseModel
from finetune.weights.merge import Provenance
from model.sample import Sample

Stage = dict[str, Any]  # how, and the model that went in: its name, commit and fingerprint
_ANCHOR = "\n"  # which keeps SentencePiece from adding or dropping a space at the start


def write_notes(
    folder: Path,
    base: BaseModel,
    how: Literal["extended", "trained"] | None,
    provenance: Provenance | None = None,
    **facts: Any,
) -> None:
    """Writes shardtune.json for a model made from `base`. `how` is None for a mere conversion."""
    notes = base.notes | facts
    if how:
        files = base.files
        stage: Stage = {
            "how": how,
            "model": files.name,
            "commit": files.commit,
            "fingerprint": base.fingerprint,
        }
        earlier = notes.pop("provenance", None)  # it is the base's, and so no longer this model's
        if earlier and earlier != provenance:
            stage["provenance"] = earlier
        notes["made_from"] = [*notes.get("made_from", []), stage]
    if provenance:
        notes["provenance"] = provenance
    if notes:
        write_json(folder / NOTES_FILE, notes)


def write_provenance(folder: Path, provenance: Provenance | None) -> None:
    """Writes a readable copy of the provenance that an adapter or a GGUF file holds."""
    if provenance:
        write_json(folder / NOTES_FILE, {"provenance": provenance})


def before_extension(base: BaseModel) -> Stage | None:
    """Returns the latest ancestor with a smaller vocabulary whose rows were all trained."""
    stages = list(base.notes.get("made_from", []))
    while stages and stages[-1]["how"] != "extended":
        stages.pop()
    first = None
    while stages and stages[-1]["how"] == "extended":
        first = stages.pop()
    return first


def has_untrained_tokens(base: BaseModel) -> bool:
    stages = base.notes.get("made_from", [])
    return bool(stages) and stages[-1]["how"] == "extended"


def name_of(stage: Stage) -> str:
    if stage["model"] is None:  # an upload leaves it out
        raise MissingFile("This model was made from a folder on another machine.")
    return f"{stage['model']}@{stage['commit']}" if stage["commit"] else stage["model"]


def require_unchanged(stage: Stage, model: BaseModel) -> None:
    if model.fingerprint != stage["fingerprint"]:
        raise UserError(f"{stage['model']} has other weights than when it was extended.")


class Retokenizer:
    """Converts the token ids of an extended vocabulary to those of the original one."""

    def __init__(self, old: Any, new: Any) -> None:
        """Takes two `tokenizers.Tokenizer`s, of which `new` has kept every id of `old`."""
        self._old = old
        self._new = new
        self._first_new = max(old.get_vocab().values()) + 1
        added = new.get_added_tokens_decoder()
        self._added = {token for token in added if token >= self._first_new}
        self._anchor = old.encode(_ANCHOR, add_special_tokens=False).ids
        self.pieces = lru_cache(None)(self._pieces)

    def _encoded(self, text: str) -> list[int]:
        anchored = self._old.encode(_ANCHOR + text, add_special_tokens=False).ids
        if anchored[: len(self._anchor)] == self._anchor:
            return anchored[len(self._anchor) :]
        return self._old.encode(text, add_special_tokens=False).ids

    def _pieces(self, token: int) -> list[int]:
        if token < self._first_new:
            return [token]
        written = self._new.id_to_token(token)
        if token in self._added:
            return self._encoded(written)
        return [piece.id for piece in self._old.model.tokenize(written)]

    def tokens(self, tokens: list[int]) -> list[int]:
        """Returns the old ids of the text. An added token also changes how its neighbours split."""
        if self._added.isdisjoint(tokens):
            return [piece for token in tokens for piece in self.pieces(token)]
        if min(tokens) < 0:  # an image's, which stay as they are
            runs = [list(run) for _, run in groupby(tokens, lambda token: token < 0)]
            return [piece for run in runs for piece in self.tokens(run)]
        text = self._new.decode(self._anchor + tokens, skip_special_tokens=False)
        return self._encoded(text.partition(_ANCHOR)[2])

    def sample(self, sample: Sample, is_text: bool) -> Sample:
        """Returns the sample in old ids. Plain text masks only its first token's pieces."""
        ids, is_target = sample.ids, sample.loss_mask
        if is_text:
            tokens = self.tokens(ids.tolist())
            untrained = 1 if is_target[1] else 1 + len(self.pieces(int(ids[1])))  # after a BOS
            return Sample(np.array(tokens), np.arange(len(tokens)) >= untrained)
        cuts = np.flatnonzero(is_target[1:] != is_target[:-1]) + 1
        spans = [self.tokens(span.tolist()) for span in np.split(ids, cuts)]
        loss_mask = np.repeat(is_target[[0, *cuts]], [len(span) for span in spans])
        return Sample(np.concatenate(spans), loss_mask)
