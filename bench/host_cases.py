"""What `bench.host` measures, at the sizes that a GPU runs. Beside "colofast", each case has one rival."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from accelerate import Accelerator
from torch import Tensor
from triton.runtime.jit import JITFunction

from bench.cases import colodiff, depthpilot, patched_models, svd, train_endogen, vae
from bench.cases.endogen_decoding import random_gpt
from bench.registry import Call, Providers, Workload
from bench.rivals.colodiff import PlainColoDiff
from bench.rivals.depthpilot import PlainDepthPilot
from bench.rivals.endogen import PlainEndoGenLoss
from colofast import ops
from colofast.devices import half_dtype
from colofast.options.training import LoopSettings
from colofast.training.colodiff.objective import denoising_loss as colodiff_loss
from colofast.training.depthpilot.train import denoising_loss as depthpilot_loss
from colofast.training.endogen.train import NextTokenLoss, next_token_loss
from colofast.training.examples.batches import Batch
from colofast.training.trainer import Objective, Trainer

BARE = "bare launch"
# Ops that launch nothing but their own kernels. A tuple is the shape of a tensor.
OP_ARGUMENTS: dict[str, list[Any]] = {
    "modulated_norm": [(16, 64, 1024), (16, 1, 1024), (16, 1, 1024), (16, 64, 1024), (16, 1, 1024)],
    "timestream_attention": [(1, 16, 64, 16, 64)] * 3,
    "value_embed_attention": [*[(16, 64, 16, 64)] * 4, (16, 64)],
    "add_layer_norm": [(32, 1024, 320), (320,), (320,), (32, 1024, 320)],
    "blend": [(32, 1024, 320), (32, 1024, 320), (32,)],
    "group_norm_silu": [(32, 320, 32, 32), 32, (320,), (320,)],
    "rms_norm": [(32, 1024, 768), (768,)],
}
Step = tuple[Objective, Batch]


def bare_launches(call: Call) -> Call:
    """`kernel[grid](...)` for each kernel that the first `call` of its kind launches, on the same arguments."""
    with mock.patch.object(JITFunction, "run", autospec=True, side_effect=JITFunction.run) as run:
        call()
    launches = []
    for (kernel, *args), options in run.call_args_list:
        grid, _ = options.pop("grid"), options.pop("warmup")
        args += [options.pop(name) for name in kernel.arg_names[len(args) :]]  # by position, which is the cheaper
        launches.append((kernel, grid, args, options))
    assert launches, "the call launched no Triton kernel"
    return lambda: [kernel[grid](*args, **options) for kernel, grid, args, options in launches]


def build_op(name: str, device: torch.device) -> Providers:
    def tensor(shape: tuple[int, ...]) -> Tensor:
        layout = torch.channels_last if name == "group_norm_silu" and len(shape) == 4 else torch.contiguous_format
        return torch.empty(shape, dtype=torch.float16, device=device, memory_format=layout)

    call = partial(getattr(ops, name), *(tensor(x) if isinstance(x, tuple) else x for x in OP_ARGUMENTS[name]))
    bare = bare_launches(call)
    return {"colofast": lambda: call, BARE: lambda: bare}


def _never_saved(folder: Any) -> None:
    raise NotImplementedError


def colodiff_step(is_plain: bool, device: torch.device) -> Step:
    setting = colodiff.SETTINGS["gpu"]
    config = colodiff.configure("paper", setting.frames, 128, 128)
    model = colodiff.random_model(config, device)
    with device:
        clean, noise = torch.randn(2, setting.batch, config.frames, config.channels, *config.latent_size)
        timestep, context_timestep, labels = torch.zeros(3, setting.batch, dtype=torch.long)
        is_context = torch.zeros(setting.batch, config.frames, dtype=torch.bool)
    batch = {"clean": clean, "noise": noise, "labels": labels[:, None], "is_context": is_context}
    batch |= {"timestep": timestep, "context_timestep": context_timestep}
    network = PlainColoDiff(model, compiled=False) if is_plain else model
    return Objective(network, partial(colodiff_loss, config), _never_saved), batch


def depthpilot_step(is_plain: bool, device: torch.device) -> Step:
    setting = depthpilot.TRAINING["gpu"]
    model = depthpilot.random_model(setting, device)
    batch = depthpilot.random_batch(setting, model.config.embedding_width, device)
    return Objective(PlainDepthPilot(model) if is_plain else model, depthpilot_loss, _never_saved), batch


def endogen_step(is_plain: bool, device: torch.device) -> Step:
    preset, grid_size, vocab, clips = train_endogen.SETTINGS["gpu"]
    model = random_gpt(preset, grid_size, vocab, torch.float32, device)
    with device:
        batch = {"tokens": torch.randint(vocab, (clips, grid_size**2)), "labels": torch.randint(8, (clips, 1))}
    network = PlainEndoGenLoss(model, compiled=False) if is_plain else NextTokenLoss(model)
    return Objective(network, next_token_loss, _never_saved), batch


STEPS = {"train_colodiff": colodiff_step, "train_depthpilot": depthpilot_step, "train_endogen": endogen_step}


def trainer_call(make_step: Callable[[bool, torch.device], Step], device: torch.device) -> Call:
    """The step that `colofast train` takes by default."""
    objective, batch = make_step(False, device)
    trainer, numbers = Trainer(objective, LoopSettings(), Accelerator(), device), itertools.count()
    return lambda: trainer.step(batch, next(numbers))


def plain_call(make_step: Callable[[bool, torch.device], Step], device: torch.device) -> Call:
    """The same work in plain PyTorch: the loss in half precision, clipping, AdamW and the weight average."""
    (model, loss_of, _), batch = make_step(True, device)
    settings, weights = LoopSettings(), [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer, averages = torch.optim.AdamW(weights, settings.learning_rate, fused=True), copy.deepcopy(weights)
    dtype = half_dtype(device)

    def step() -> Tensor:
        with torch.autocast(device.type, dtype):
            loss = loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, settings.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_([*averages], [*weights], 1 - settings.ema_decay)
        return loss.detach()

    return step


def build_training(case: str, device: torch.device) -> Providers:
    return {"colofast": partial(trainer_call, STEPS[case], device), "eager": partial(plain_call, STEPS[case], device)}


def workloads() -> Iterator[Workload]:
    for name, arguments in OP_ARGUMENTS.items():
        yield Workload(name, "x=" + "x".join(map(str, arguments[0])), torch.float16, "forward", partial(build_op, name))
    for module in patched_models, svd, vae:
        for workload in module.workloads("gpu"):
            if workload.mode != "sample" and not workload.case.endswith("_no_graph"):  # those repeat the same calls
                yield workload
    for module in colodiff, depthpilot, train_endogen:
        for workload in module.workloads("gpu"):
            if workload.case in STEPS:
                yield replace(workload, build=partial(build_training, workload.case))
