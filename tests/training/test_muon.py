import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from colofast.options.training import LoopSettings
from colofast.training.muon import Muon
from colofast.training.optimizers import build_optimizers, restore_optimizer_state
from tests.checks import relative_error


@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (1, 9)])
def test_it_goes_on_from_the_state_of_torchs_muon_as_that_would(shape):
    weight = nn.Parameter(torch.randn(shape))
    theirs = torch.optim.Muon([weight], 0.1, 0.3, adjust_lr_fn="match_rms_adamw")
    weight.grad = torch.randn(shape)
    theirs.step()
    twin = nn.Parameter(weight.detach().clone())
    ours = Muon([twin], 0.1, 0.3)
    restore_optimizer_state(ours, twin, "w", {f"w/{kind}": x for kind, x in theirs.state[weight].items()})
    for _ in range(3):
        start = twin.data.copy_(weight.data).clone()
        weight.grad = twin.grad = torch.randn(shape)
        theirs.step()
        ours.step()
        assert relative_error(twin - start, weight - start) < 0.05  # theirs rounds each product to bf16
    assert torch.equal(ours.state[twin]["momentum_buffer"], theirs.state[weight]["momentum_buffer"])


def test_a_zero_or_missing_gradient_moves_nothing():
    zero, missing = (nn.Parameter(torch.ones(3, 4)) for _ in range(2))
    zero.grad = torch.zeros(3, 4)
    Muon([zero, missing], 0.1, 0).step()
    assert zero.eq(1).all() and missing.eq(1).all()


def test_on_a_cpu_its_products_are_fp32():
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket.__name__.endswith("mm"):
                dtypes.add(args[0].dtype)
            return func(*args, **(kwargs or {}))

    dtypes, layer = set(), nn.Linear(4, 6, bias=False)
    layer.weight.grad = torch.randn(6, 4)
    (optimizer,) = build_optimizers(layer, LoopSettings(optimizer="muon"))
    with Products():
        optimizer.step()
    assert dtypes == {torch.float32}
