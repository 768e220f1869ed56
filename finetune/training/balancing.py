"""Decides whether a run adds the model's load-balancing loss, and with which coefficient."""

from dataclasses import replace

from finetune.config.schema import Config
from finetune.errors import UserError, log
from finetune.weights.base import BaseModel
from model.backbone import Backbone

_KEY = "router_aux_loss_coef"


def coefficient_of(config: Config, backbone: Backbone) -> float:
    """Returns the weight of the balancing loss in this run, or 0 if it has none."""
    loss = backbone.balancing_loss
    if config.lora.enable or loss is None or loss.obstacle:
        return 0.0
    given = config.router_aux_loss_coef
    return float(loss.coefficient if given is None else given)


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
    if config.router_aux_loss_coef and (loss is None or loss.obstacle):
        reason = loss.obstacle if loss else "transformers gives this model no load-balancing loss"
        raise UserError(f"{_KEY} can't be applied: {reason}. Remove it.")
    if loss and loss.obstacle and loss.coefficient and config.router_aux_loss_coef is None:
        log.warning(f"The routers train without a load-balancing loss: {loss.obstacle}.")
    coefficient = coefficient_of(config, base.backbone)
    if coefficient:
        log.info(
            f"The routers train, so the model's load-balancing loss is added, times "
            f"{coefficient:g}. It can take a further forward pass in each step. "
            f"{_KEY}: 0 turns it off."
        )
    return replace(config, router_aux_loss_coef=coefficient)
