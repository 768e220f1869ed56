"""A second set of modules around an engine's weights, for many small forward passes.

It copies no frozen weight. It has none of training's hooks and wrappers, so a pass through it runs
no collective, and can be captured as a graph.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from finetune.engine.engine import Engine
from finetune.parallel import fsdp
from finetune.parallel.parallelize import compile_blocks, unwrap
from finetune.parallel.stage import Inputs, Stage, set_parameter
from model.layers.adapter import Adapter
from model.layers.linear import Linear
from model.loss import Outputs
from model.parameters import Role


class Replica:
    def __init__(self, engine: Engine, trims_last_block: bool) -> None:
        """The engine's layout must have only data ranks."""
        self.engine = engine
        network = engine.blueprint.build(replace(engine.options, trims_last_block=trims_last_block))
        self.stage = Stage(network, is_first=True, is_last=True).eval()
        self.is_compiled = False

    @contextmanager
    def filled(self) -> Iterator[None]:
        """Gathers the weights, and holds them as they are now. A collective.

        Meanwhile the engine itself may run only if it keeps its weights gathered.
        """
        (root,) = self.engine.roots
        fsdp.release_trained(root)
        fsdp.gather(root)
        network = self.stage.network
        linears = [module for module in network.modules() if isinstance(module, Linear)]
        try:
            with torch.no_grad():
                self._share_tensors(root.stage.network)
                for linear in linears:
                    linear.fix_update(self.engine.blueprint.dtype)
            yield
        finally:
            for linear in linears:
                linear.fix_update(None)
            for name, parameter in network.named_parameters(remove_duplicate=False):
                set_parameter(network, name, nn.Parameter(parameter.to("meta"), False))
            self.engine.release_for_update()

    def _share_tensors(self, source: nn.Module) -> None:
        engine = self.engine
        network = self.stage.network
        dtypes = network.fixed_dtypes()
        for name, parameter in source.named_parameters(remove_duplicate=False):
            values = parameter.detach()
            # Training casts these in every pass.
            if parameter.requires_grad and name in dtypes:
                values = values.to(dtypes[name])
            elif name in engine.trainable and engine.fusion.infos[name].role is Role.WEIGHT:
                values = values.to(engine.blueprint.dtype)
            set_parameter(network, name, nn.Parameter(values, requires_grad=False))
        for name, buffer in source.named_buffers(remove_duplicate=False):
            owner, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(owner), attribute, buffer)
        for name, module in source.named_modules():
            if isinstance(module, Adapter):
                vars(network.get_submodule(name))["enabled"] = module.enabled

    @torch.no_grad()
    def logits(self, inputs: Inputs) -> Tensor:
        return self.stage(inputs, Outputs.logits, None)

    def compile(self) -> None:
        compile_blocks(self.stage.network)
        self.is_compiled = True

    def undo_compile(self) -> None:
        unwrap(self.stage)
        self.is_compiled = False
