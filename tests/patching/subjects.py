"""Small models of each family with inputs for them, and the check that two models compute the same."""

import copy
from dataclasses import dataclass, field, replace

import pytest
import torch
from torch import nn

import colofast
from bench.rivals.diffusers_latte import random_diffusers_latte
from bench.rivals.efficient_kan import efficient_kan
from bench.rivals.released_latte import Endora, Latte
from tests.patching import look_alikes


class ResearchKAN(nn.Module):
    """Has the attributes of efficient-kan's layer, with weights large enough for the splines to matter."""

    def __init__(self, inputs, outputs, grid_size=5, spline_order=3, scaler=True, activation=nn.SiLU):
        super().__init__()
        self.in_features, self.out_features, self.spline_order = inputs, outputs, spline_order
        self.enable_standalone_scale_spline, self.base_activation = scaler, activation()
        knots = torch.arange(-spline_order, grid_size + spline_order + 1) * (2 / grid_size) - 1
        self.register_buffer("grid", knots.repeat(inputs, 1))
        self.base_weight = nn.Parameter(torch.randn(outputs, inputs) / inputs**0.5)
        self.spline_weight = nn.Parameter(torch.randn(outputs, inputs, grid_size + spline_order) / inputs**0.5)
        if scaler:
            self.spline_scaler = nn.Parameter(torch.randn(outputs, inputs))

    def forward(self, x):
        rows = x.reshape(-1, self.in_features)
        scaler = self.spline_scaler if self.enable_standalone_scale_spline else torch.ones_like(self.base_weight)
        base = self.base_activation(rows) @ self.base_weight.T
        splines = efficient_kan(rows, 0 * self.base_weight, self.spline_weight, scaler, self.grid, self.spline_order)
        return (base + splines).reshape(*x.shape[:-1], self.out_features)


@dataclass
class Subject:
    model: nn.Module
    args: tuple
    kwargs: dict = field(default_factory=dict)

    def __call__(self):
        output = self.model(*self.args, **self.kwargs)
        return output if isinstance(output, torch.Tensor) else output[0]

    def using(self, model):
        return replace(self, model=model)

    def copy(self):
        return self.using(copy.deepcopy(self.model))

    def patched(self):
        twin = self.copy()
        assert colofast.patch(twin.model).swapped
        return twin

    def to(self, device, dtype=None):
        def move(value):
            if not isinstance(value, torch.Tensor):
                return value
            return value.to(device, dtype if value.is_floating_point() else None)

        kwargs = {name: move(value) for name, value in self.kwargs.items()}
        return Subject(self.copy().model.to(device, dtype), tuple(map(move, self.args)), kwargs)

    def results(self):
        """The output and every gradient, by name, under a fixed seed."""
        self.model.zero_grad()
        x = self.args[0].detach().requires_grad_()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            output = replace(self, args=(x, *self.args[1:]))()
            weights = torch.linspace(0, 1000, output.numel(), dtype=torch.float64).sin().reshape(output.shape)
            output.backward(weights.to(output))
        gradients = [parameter.grad for parameter in self.model.parameters()]
        return {"output": output.detach(), "x": x.grad, **dict(enumerate(gradients))}


def assert_same(actual, expected):
    """Two fp32 subjects agree to rounding, and the same parameters get gradients."""
    actual, expected = actual.results(), expected.results()
    assert actual.keys() == expected.keys()
    # A key's bias has no true gradient, so rounding is measured against the largest one.
    floor = 1e-6 * max(value.norm() for value in expected.values() if value is not None)
    for name, value in expected.items():
        assert (actual[name] is None) == (value is None), name
        if value is not None:
            assert (actual[name].shape, actual[name].dtype) == (value.shape, value.dtype), name
            assert (actual[name] - value).norm() <= 1e-4 * value.norm() + floor, name


def kan(**options):
    torch.manual_seed(0)
    model = nn.Sequential(ResearchKAN(7, 9, **options), nn.LayerNorm(9), ResearchKAN(9, 4, **options))
    return Subject(model, (torch.randn(2, 5, 7),))


def latte(cls=Latte, *, batch=2, frames=3, size=4, depth=4, width=64, heads=2, classes=3, mode="math"):
    torch.manual_seed(0)
    model = cls(width=width, heads=heads, depth=depth, size=size, frames=frames, classes=classes, mode=mode)
    args = torch.randn(batch, frames, 4, size, size), torch.randint(1000, (batch,))
    return Subject(model, args, {"y": torch.randint(classes, (batch,))} if classes else {})


def endora():
    return latte(Endora, classes=0)


def latte_img(cls=look_alikes.JointLatte, *, classes=3, images=2):
    """With classes, it takes images in training alone."""
    torch.manual_seed(0)
    model = cls(width=16, heads=2, depth=4, size=4, frames=3, classes=classes)
    labels = {"y": torch.randint(classes, (2,)), "y_image": torch.randint(classes, (2, images))} if classes else {}
    args = torch.randn(2, 3 + images, 4, 4, 4), torch.randint(1000, (2,))
    return Subject(model, args, {**labels, "use_image_num": images})


def dit():
    torch.manual_seed(0)
    return Subject(look_alikes.DiT(), (torch.randn(2, 4, 4, 6), torch.randint(1000, (2,))))


def gpt(**options):
    torch.manual_seed(0)
    return Subject(look_alikes.GPT(**options), (torch.randn(2, 6, 11), torch.randint(3, (2,))))


def vq():
    torch.manual_seed(0)
    return Subject(look_alikes.VQModel(), (torch.randn(2, 3, 6, 8),))


def families():
    """A builder of `(model, inputs)` for each research family, by name. Its tensors have the batch first."""

    def positional(build, *more):
        def built():
            subject = build()
            return subject.model, (*subject.args, *more)

        return built

    return {
        "latte": positional(lambda: latte(width=16, classes=0)),
        "latte_img": positional(lambda: latte_img(classes=0), None, False, None, 2),
        "dit": positional(dit),
        "kan": positional(kan),
        "gpt": positional(gpt),
        "vq": positional(vq),
    }


def diffusers_latte(*, batch=2, frames=3, size=(4, 8), **config):
    pytest.importorskip("diffusers")
    torch.manual_seed(0)
    model = random_diffusers_latte(width=64, heads=2, depth=4, size=4, frames=3, caption_channels=12, **config)
    args = torch.randn(batch, 4, frames, *size), torch.randint(1000, (batch,)), torch.randn(batch, 5, 12)
    return Subject(model, args)


def svd(*, batch=2, frames=3, size=(3, 4), tokens=1, **config):
    from bench.rivals.svd import random_unet  # imports diffusers, which the other subjects do without

    model = random_unet(small=True, **config).requires_grad_()
    torch.manual_seed(0)
    args = torch.randn(batch, frames, 8, *size), torch.randn(batch), torch.randn(batch, tokens, 32)
    return Subject(model, (*args, torch.rand(batch, 3)))


def shallow_svd(**options):
    """One level, with a transformer in the mid block alone."""
    blocks = {"down_block_types": ("DownBlockSpatioTemporal",), "up_block_types": ("UpBlockSpatioTemporal",)}
    return svd(**blocks, block_out_channels=(64,), num_attention_heads=(2,), **options)


FAMILIES = [kan, latte, endora, diffusers_latte, shallow_svd]


def calls(monkeypatch, op):
    """Records the shape of the first argument of each call to one of `colofast.ops`."""
    shapes, real = [], getattr(colofast.ops, op)

    def record(first, *args, **kwargs):
        shapes.append(tuple(first.shape))
        return real(first, *args, **kwargs)

    monkeypatch.setattr(colofast.ops, op, record)
    return shapes


def reasons(report):
    return {layer.name: layer.detail for layer in report.left}
