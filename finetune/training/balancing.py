"""Decides whether a run adds the model's load-balancing loss, and with which coefficient."""

from dataclasses import replace

from finetune.config.schema import Config
from finetune.errors import UserError, log
from finetune.weights.base import BaseModel
from model.backbone import Backbone
from model.layers.balance import DEFAULT_COEFFICIENT

_KEY = "router_aux_loss_coef"
# The loss is at least the number of experts for each token. Past this weight it would outweigh what
# the run is meant to learn, as with the 0.9 in gpt-oss's config.json.
_LARGEST_INHERITED = 0.1


def coefficient_of(config: Config, backbone: Backbone) -> float:
    """Returns the weight of the balancing loss in this run, or 0 if it has none."""
    loss = backbone.balancing_loss
    if config.lora.enable or loss is None or loss.obstacle:
        return 0.0
    if config.router_aux_loss_coef is not None:
        return float(config.router_aux_loss_coef)
    return (
        float(loss.coefficient) if loss.coefficient <= _LARGEST_INHERITED else DEFAULT_COEFFICIENT
    )


def with_balancing_coefficient(config: Config, base: BaseModel) -> Config:
    """Returns the config with the coefficient that the run keeps, and says what that means."""
    loss = base.backbone.balancing_loss
    if config.lora.enable:
        text = base.config.get("text_config") or base.config
        if loss and text.get("output_router_logits"):
            log.warning(
                "config.json sets output_router_logits, but LoRA leaves the routers frozen, "
                "so no load-balancing loss is added."
            )
        return config
    obstacle = loss.obstacle if loss else "transformers gives this model no load-balancing loss"
    if config.router_aux_loss_coef and obstacle:
        raise UserError(f"{_KEY} can't be applied: {obstacle}. Remove it.")
    coefficient = coefficient_of(config, base.backbone)
    if config.router_aux_loss_coef is None and base.backbone.expert_layers:
        if obstacle:
            log.warning(f"The routers train without a load-balancing loss: {obstacle}.")
        elif loss and coefficient != loss.coefficient:
            log.warning(
                f"config.json's {_KEY} of {loss.coefficient:g} would outweigh the run's own loss, "
                f"so it is not used. To use it all the same, set {_KEY}: {loss.coefficient:g}."
            )
    if coefficient:
        log.info(
            f"The routers train, so the model's load-balancing loss is added, times "
            f"{coefficient:g}. It can take a further forward pass in each step. "
            f"{_KEY}: 0 turns it off."
        )
    return replace(config, router_aux_loss_coef=coefficient)
