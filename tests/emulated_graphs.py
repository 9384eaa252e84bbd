"""CUDA graphs on a CPU, so that staleness is tested without a GPU.

Like the real thing, a replay runs no Python: it repeats the recorded operators on the very same memory. Reading a value
back during capture is an error. Random numbers follow the generator's state at each replay, and where the captured code
went back to an earlier state, as gradient checkpointing does, so does the replay.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from colofast.sampling import graphs


def _generator_state():
    return torch.get_rng_state().numpy().tobytes()


class EmulatedGraph(TorchDispatchMode):
    def __init__(self, stream, pool):
        super().__init__()
        self.steps, self.first_state = [], _generator_state()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default), "host sync"
        before = _generator_state() if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "profiler"):
            # Aliases keep pointing at this memory, even if a parameter's .data is replaced.
            aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.steps.append((func, *aliases, before, before and _generator_state()))
        return result

    def replay(self):
        states = {self.first_state: torch.get_rng_state()}  # what each state of the capture is in this replay
        for func, args, kwargs, result, before, after in self.steps:
            if before:
                assert before in states, "seeded during capture"
                torch.set_rng_state(states[before])
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
            if after:
                states[after] = torch.get_rng_state()

    def pool(self):
        return None


def emulate(monkeypatch):
    monkeypatch.setattr(graphs, "_on_gpu", lambda module: True)
    monkeypatch.setattr(graphs, "_capture_stream", lambda device: None)
    monkeypatch.setattr(graphs, "capturing", EmulatedGraph)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)


def emulate_training(monkeypatch):
    """Returns a list, which gains each graph that a training step captures."""
    from colofast.training import graphed_step, trainer

    captured = []

    def record(run):
        with EmulatedGraph(None, None) as graph:
            loss = run()
        captured.append(graph)
        return graphed_step._Recording(graph, loss)

    monkeypatch.setattr(trainer, "has_graphs", lambda device: True)
    monkeypatch.setattr(graphed_step, "_refusing_to_wait", nullcontext)
    monkeypatch.setattr(graphed_step, "_record", lambda passes, device: [record(run) for run in passes])
    return captured
