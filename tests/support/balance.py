"""The experts' loads and the balancing loss, as stock transformers has them for a whole batch."""

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence


def stock_step(model, samples):
    """Returns the mean cross-entropy and the balancing loss of the samples, as one padded batch.

    A sample's last token is only predicted, so the model does not read it.
    """

    def padded(rows):
        return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)

    is_real = padded([torch.ones(len(sample) - 1, dtype=torch.long) for sample in samples])
    outputs = model(
        input_ids=padded([sample.inputs for sample in samples]),
        attention_mask=is_real,
        output_router_logits=True,
        use_cache=False,
    )
    is_target = padded([sample.loss_mask[1:] for sample in samples])
    targets = padded([sample.ids[1:].astype("int64") for sample in samples])
    loss = F.cross_entropy(outputs.logits[is_target], targets[is_target])
    return loss, outputs.aux_loss


def stock_loads(model, samples):
    """Returns how many tokens each expert is given, as (layers, experts). Samples run alone."""
    layers = [each for each in model.modules() if type(each).__name__.endswith("Experts")]
    loads = {layer: torch.zeros(layer.num_experts) for layer in layers}

    def count(layer, arguments):
        loads[layer] += arguments[1].flatten().bincount(minlength=layer.num_experts)

    hooks = [layer.register_forward_pre_hook(count) for layer in layers]
    with torch.no_grad():
        for sample in samples:
            model(input_ids=torch.tensor(sample.inputs)[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(list(loads.values()))
