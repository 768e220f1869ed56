"""What a rank holds and receives while it trains a step."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

from torch.utils.weak import WeakIdKeyDictionary

from finetune.parallel.mesh import local
from model.layers import experts


@contextmanager
def arriving_rows():
    """Yields a list that gets, for each all-to-all of rows, how many each local expert receives."""
    calls = []
    count = experts.rows_by_rank

    def watched(leaving, arriving):
        calls.append(arriving.sum(0).tolist())
        return count(leaving, arriving)

    with mock.patch.object(experts, "rows_by_rank", watched):
        yield calls


class LiveStorages:
    """Follows every tensor that a layer has had as a parameter, so FSDP's gathered copies count."""

    def __init__(self):
        self.names = WeakIdKeyDictionary()
        self.expert_bytes = Counter()  # the peak of each kind
        self.gathered_adapters = 0  # the most blocks that had theirs gathered at once

    @contextmanager
    def watching(self, optimizer):
        """Looks as each part of a block begins, and as the update does."""
        (root,) = optimizer.engine.roots
        network = root.stage.network
        parts = [part for block in network.blocks().values() for part in block.children()]
        update = optimizer.step

        def look(*_):
            self._look(network, optimizer)

        def look_then_update(*args):
            look()
            update(*args)

        with ExitStack() as stack:
            for module in {*parts, *experts.routed_experts(network)}:
                stack.enter_context(module.register_forward_pre_hook(look))
            stack.enter_context(mock.patch.object(optimizer, "step", look_then_update))
            yield

    def _look(self, network, optimizer):
        engine = optimizer.engine
        for name, tensor in (*engine.parameters.items(), *network.named_parameters()):
            self.names[tensor] = name
        storages = {}
        gathered = set()
        for tensor, name in self.names.items():
            info = engine.fusion.infos[name]
            is_copy = tensor is not engine.parameters[name]
            if info.trains and is_copy and local(tensor).untyped_storage().nbytes():
                gathered.add(info.layer)
            if not info.of_experts:
                continue
            held = [("trained" if info.trains else "frozen", tensor), ("gradients", tensor.grad)]
            held += [("adam", moments.get(name)) for moments in optimizer.moments.values()]
            for kind, each in held:
                if each is not None:
                    storage = local(each).untyped_storage()
                    storages[storage.data_ptr()] = kind, storage.nbytes()
        now = Counter()
        for kind, size in storages.values():
            now[kind] += size
        self.expert_bytes |= now
        self.gathered_adapters = max(self.gathered_adapters, len(gathered - {None}))
