"""CUDA graphs' rules without a GPU: a replay runs no Python of the recorded code, and writes the same tensors."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value on the host"
        out = op(*args, **(kwargs or {}))
        if not op.is_view:
            # Aliases, so that autograd still finds itself the only owner of a gradient and keeps it without a copy.
            self.steps.append((op, *tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs or {}, out))))
        return out

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, out in self.steps:
                for old, new in zip(tree_leaves(out), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr() and 0 not in old.stride():
                        old.copy_(new)


def record_on_tape(_recorder, work):
    """Takes the place of `Recorder.record`."""
    with Tape() as tape:
        work()
    return tape.replay
