"""How to read data that a saved model was not trained on."""

from dataclasses import replace

from finetune.config.data_schema import DataConfig
from finetune.config.parsing import config_from
from finetune.data.columns import COLUMNS_FLAG, columns_of, has_columns
from finetune.data.sources import Source
from finetune.inference.saved_model import SavedModel

_OF_ANSWERS = ("completion", "reasoning", "chosen", "rejected")


def reading_for(
    saved: SavedModel, sources: list[Source], columns: dict[str, str], asks: bool = False
) -> DataConfig:
    """As its run read its own. The run's columns serve if these files have them too."""
    config = config_from(saved.run.facts["config"]).data if saved.run else DataConfig()
    own = config.columns
    if asks:  # a file of prompts has no answers
        own = {ours: name for ours, name in own.items() if ours not in _OF_ANSWERS}
    if not columns and own and all(has_columns(source.files[0], own) for source in sources):
        columns = own
    return replace(
        config,
        columns=columns or columns_of(sources, COLUMNS_FLAG, asks),
        data="",
        instruct_data=[{"path": source.name} for source in sources],
        eval_data="",
        eval_instruct_data="",
        eval_fraction=0.0,
        max_bad_share=1.0,  # these commands have no flag to raise it with
    )
