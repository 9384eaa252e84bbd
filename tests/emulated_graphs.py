"""CUDA graphs on a CPU, so that staleness is tested without a GPU.

Like the real thing, a replay runs no Python: it repeats the recorded operators on the very same memory. Reading a value
back during capture is an error.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from colofast.sampling import graphs


class EmulatedGraph(TorchDispatchMode):
    def __init__(self, stream, pool):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default), "host sync"
        result = func(*args, **(kwargs or {}))
        if not func.is_view:  # aliases keep pointing at this memory, even if a parameter's .data is replaced
            self.steps.append((func, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))))
        return result

    def replay(self):
        for func, args, kwargs, result in self.steps:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def pool(self):
        return None


def emulate(monkeypatch):
    monkeypatch.setattr(graphs, "_on_gpu", lambda module: True)
    monkeypatch.setattr(graphs, "_capture_stream", lambda device: None)
    monkeypatch.setattr(graphs, "capturing", EmulatedGraph)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
