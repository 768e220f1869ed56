"""The adapter that a run starts from: found, checked against the base, and read. Rank 0 only."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from finetune.choosing.start import place_of_the_start
from finetune.config.schema import Config
from finetune.errors import UserError, brief, log, without_warnings
from finetune.inference.saved_model import SavedModel
from finetune.run.folder import RunFolder
from finetune.tokenizer.files import as_hf_tokenizer, hf_tokenizer
from finetune.weights import trained
from finetune.weights.base import BaseModel
from finetune.weights.formats import peft
from finetune.weights.formats.served import has_own_tokenizer
from finetune.weights.merge import Trained
from finetune.weights.starting_point import StartingPoint, starting_point
from model.blueprint import Blueprint
from model.rows import Rows


def _require_same_tokens(adapter: Path, base: BaseModel, config: Config) -> None:
    """A run reads its data with the model's tokenizer, which lacks any that an adapter added."""
    if not has_own_tokenizer(adapter):
        return
    with without_warnings():
        theirs = hf_tokenizer(adapter, model_folder=base.files.folder).get_vocab()
        ours = as_hf_tokenizer(base.files, tokenizer=config.tokenizer).get_vocab()
    if added := sorted(theirs.items() - ours.items()):
        raise UserError(
            f"init_from: {adapter} has tokens that {base.files.name} lacks, such as "
            f"{brief(added[0][0])}. Merge it with `finetune export --format hf`, and give that as "
            "model_id_or_path."
        )


@dataclass
class InitFrom:
    place: Path
    base: BaseModel
    fingerprint: str | None = None  # once it is read

    @staticmethod
    def find(
        config: Config, folder: RunFolder, base: BaseModel, template: str | None
    ) -> "InitFrom | None":
        if not config.init_from:
            return None
        if folder.has_results and "started_from" in folder.saved:
            # Its run may have gone on.
            place = trained.find(Path(folder.saved["started_from"]["path"]))
        else:
            place = place_of_the_start(config)
        info = trained.recorded_info(place)
        if info.backbone not in ("auto", base.backbone_name):
            raise UserError(
                f"init_from: {place} was trained on another backbone. "
                f"Set backbone: {info.backbone}."
            )
        info.check_record(base, place)
        if not info.fingerprint and (place / peft.CONFIG_FILE).exists():
            _require_same_tokens(place, base, config)
        if info.base_record and info.chat_template and not template and not folder.has_results:
            files = sorted(
                (place.parent if place.is_file() else place).glob("**/chat_template.jinja")
            )
            own = shlex.quote(str(files[0])) if files else "FILE"
            raise UserError(
                f"init_from: {place} was trained with a chat_template of its own, and this run "
                f"sets none.\n  --chat_template {own}  keeps it"
                f"\n  --chat_template {shlex.quote(config.model_id_or_path)}  takes the model's"
            )
        if info.base_record and info.chat_template != template:
            log.warning(f"init_from: {place} was trained with another chat_template.")
        return InitFrom(place, base)

    def _earlier(self) -> Trained:
        earlier = trained.read(self.place, self.base)
        earlier.check_base(self.base)
        return earlier

    def rows(self) -> Rows:
        return self._earlier().rows

    def read(self, blueprint: Blueprint, seed: int) -> StartingPoint:
        earlier = self._earlier()
        self.fingerprint = SavedModel.of(self.base, earlier).fingerprint
        return starting_point(self.base, earlier, blueprint, seed)

    def read_again(self, blueprint: Blueprint, seed: int, folder: RunFolder) -> StartingPoint:
        """Only if it is still what the run in `folder` began with."""
        start = self.read(blueprint, seed)
        if folder.saved.get("started_from", {}).get("fingerprint") != self.fingerprint:
            raise UserError(f"{self.place} has changed.")
        return start

    def record(self) -> dict[str, str | None]:
        """As run.json has it, under started_from."""
        return {"path": str(self.place.absolute()), "fingerprint": self.fingerprint}
