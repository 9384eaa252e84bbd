"""Whatever a plain model can do, the patched one can, with the same result. Every family is held to every part."""

import copy
import functools
import inspect
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from diffusers import AutoencoderKL, LatteTransformer3DModel, UNetSpatioTemporalConditionModel
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.autoencoders.autoencoder_kl_temporal_decoder import TemporalDecoder
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import colofast
from colofast.ops import dispatch
from colofast.patching.swap import original_class
from tests import checks
from tests.patching import subjects

pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped module", "ignore:There is a performance drop")


def vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return AutoencoderKL(**blocks, block_out_channels=(4, 8), norm_num_groups=2), (torch.randn(2, 3, 4, 6),)


def diffusers_latte():
    sizes = {"sample_size": 4, "patch_size": 2, "attention_head_dim": 8, "num_attention_heads": 2, "video_length": 3}
    kind = {"activation_fn": "gelu-approximate", "norm_type": "ada_norm_single", "norm_elementwise_affine": False}
    model = LatteTransformer3DModel(
        num_layers=1, caption_channels=12, in_channels=4, cross_attention_dim=16, **sizes, **kind
    )
    return model, (torch.randn(2, 4, 3, 4, 4), torch.tensor([5, 9]), torch.randn(2, 5, 12))


def svd_unet():
    model = UNetSpatioTemporalConditionModel(
        block_out_channels=(32,),
        down_block_types=("DownBlockSpatioTemporal",),
        up_block_types=("UpBlockSpatioTemporal",),
        cross_attention_dim=16,
        num_attention_heads=2,
        layers_per_block=1,
        projection_class_embeddings_input_dim=24,
        addition_time_embed_dim=8,
    )
    return model, (torch.randn(2, 3, 8, 2, 2), torch.tensor([5.0, 9.0]), torch.randn(2, 1, 16), torch.randn(2, 3))


class PairsOfFrames(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = TemporalDecoder(block_out_channels=(32,), layers_per_block=1)

    def forward(self, latents):
        return self.decoder(latents.flatten(0, 1), latents.new_zeros(latents.shape[:2]), 2).unflatten(0, (-1, 2))


def svd_decoder():
    return PairsOfFrames(), (torch.randn(2, 2, 4, 2, 3),)


BUILDERS = {build.__name__: build for build in (vae, diffusers_latte, svd_unet, svd_decoder)} | dict(
    subjects.families()
)
TRACED_IN_CI = ("latte_img", "kan", "gpt")  # each of the others takes ten seconds or more


@functools.cache
def built(family):
    torch.manual_seed(0)
    model, inputs = BUILDERS[family]()
    for weight in model.parameters():
        if weight.ndim == 1:
            nn.init.normal_(weight, 0.5, 0.3)
    return model.eval(), inputs


def pair(family):
    plain, inputs = copy.deepcopy(built(family))
    patched = copy.deepcopy(plain)
    assert colofast.patch(patched)
    return plain, patched, inputs


def run(model, inputs):
    result = model(*inputs)
    return result if isinstance(result, torch.Tensor) else result[0]


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors])


def each(change, inputs, otherwise=lambda x: x):
    return [change(x) if isinstance(x, torch.Tensor) else otherwise(x) for x in inputs]


def of_the_weights(model, inputs):
    """The model as a function of its weights, since some take no real input, and a direction to move them in."""
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def call(given):
        return run(lambda *arguments: torch.func.functional_call(model, given, arguments), inputs)

    return call, weights, {name: torch.linspace(-1, 1, x.numel()).view(x.shape) for name, x in weights.items()}


def gradients(model, inputs):
    out = run(model, inputs)
    out.float().sin().sum().backward()
    return out, flat(torch.zeros_like(x) if x.grad is None else x.grad for x in trained(model))


def second_derivatives(model, inputs):
    slopes = torch.autograd.grad(
        run(model, inputs).sin().sum(), trained(model), create_graph=True, materialize_grads=True
    )
    return [flat(torch.autograd.grad(flat(slopes).square().sum(), trained(model), materialize_grads=True))]


@torch.no_grad()
def jvp(model, inputs):
    call, weights, direction = of_the_weights(model, inputs)
    return torch.func.jvp(call, (weights,), (direction,))


def dual_tensors(model, inputs):
    call, weights, direction = of_the_weights(model, inputs)
    with forward_ad.dual_level():
        return tuple(
            forward_ad.unpack_dual(call({k: forward_ad.make_dual(x, direction[k]) for k, x in weights.items()}))
        )


@torch.no_grad()
def vmap(model, inputs):
    batched = torch.vmap(lambda *own: run(model, own), tuple(each(lambda _: 0, inputs, lambda _: None)))
    return [batched(*each(lambda x: torch.stack([x, x.flip(0)]), inputs))]


def compiled(model, inputs):
    torch.compiler.reset()
    return [run(torch.compile(model, backend="eager", fullgraph=True), inputs)]


def exported(model, inputs):
    batch = {0: torch.export.Dim("batch", max=32)}
    program = torch.export.export(model, tuple(inputs), dynamic_shapes=each(lambda _: batch, inputs, lambda _: None))
    assert "colofast" not in program.graph_module.code
    return [run(program.module(), each(lambda x: torch.cat([x, x[:1]]), inputs))]


def whole_checkpoint(model, inputs, reentrant):
    anchor = torch.zeros((), requires_grad=True)  # a reentrant checkpoint needs an input that has a gradient
    out = checkpoint(lambda anchor: run(model, inputs) + anchor, anchor, use_reentrant=reentrant)
    out.sin().sum().backward()
    return out, flat(torch.zeros_like(x) if x.grad is None else x.grad for x in trained(model))


def own_checkpoint_function(model, inputs, reentrant):
    names, seen = {module: name for name, module in model.named_modules()}, []

    def function(block, *arguments):
        seen.append(names[block])
        return checkpoint(block, *arguments, use_reentrant=reentrant)

    for module in model.modules():
        if "gradient_checkpointing" in vars(module):
            module.gradient_checkpointing, module._gradient_checkpointing_func = True, function
    return *gradients(model, inputs), torch.tensor([float(list(names.values()).index(name)) for name in seen] + [1])


def under_autocast(model, inputs):
    with torch.autocast("cpu", torch.bfloat16):
        return [run(model, inputs).float()]


def under_a_half_default(model, inputs):
    torch.set_default_dtype(torch.bfloat16)
    try:
        if colofast.unpatch(model):
            assert colofast.patch(model)
        inputs = each(lambda x: x.bfloat16() if x.is_floating_point() else x, inputs)
        return [run(nn.Module.bfloat16(model), inputs).float()]
    finally:
        torch.set_default_dtype(torch.float32)


def from_meta(model, inputs):
    values = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    values = {name: x.detach().clone() for name, x in values.items()}
    was_patched = colofast.unpatch(model)
    nn.Module.to(model, "meta")
    assert not was_patched or colofast.patch(model)
    model.to_empty(device="cpu")
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        x.detach().copy_(values[name])
    return [run(model, inputs)]


def sharded(model, inputs):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
    try:
        mesh = init_device_mesh("cpu", (1,))
        for part in [one for holder in model.modules() if isinstance(holder, nn.ModuleList) for one in holder][::-1]:
            if any(part.children()) and type(part).forward is not nn.Module.forward:
                fully_shard(part, mesh=mesh)
        out = run(fully_shard(model, mesh=mesh), inputs)
        out.sin().sum().backward()
        return out, flat(torch.zeros(x.shape) if x.grad is None else x.grad.full_tensor() for x in trained(model))
    finally:
        torch.distributed.destroy_process_group()


PARTS = {part.__name__: part for part in (gradients, second_derivatives, jvp, dual_tensors, vmap, compiled, exported)}
PARTS |= {part.__name__: part for part in (under_autocast, under_a_half_default, from_meta, sharded)}
for _part in whole_checkpoint, own_checkpoint_function:
    PARTS |= {_part.__name__ + "-reentrant" * flag: functools.partial(_part, reentrant=flag) for flag in (False, True)}
IN_HALF = ("under_autocast", "under_a_half_default")
BEYOND_FIRST_ORDER = ("second_derivatives", "jvp", "dual_tensors")  # where SDPA needs its math back end


def cases():
    for family in BUILDERS:
        for part in PARTS:
            is_traced = part in ("compiled", "exported")
            yield pytest.param(
                family, part, "auto", marks=[pytest.mark.slow] * (is_traced and family not in TRACED_IN_CI)
            )
            yield pytest.param(family, part, "torch", marks=[pytest.mark.slow] * (part != "gradients"))
            yield pytest.param(family, part, "interpreted", marks=pytest.mark.slow)


@pytest.mark.parametrize(("family", "part", "backend"), list(cases()))
def test_the_patched_model_does_what_the_plain_one_does(family, part, backend, monkeypatch):
    plain, patched, inputs = pair(family)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with ExitStack() as stack:
        if part in BEYOND_FIRST_ORDER:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        expected = PARTS[part](plain, inputs)
        if backend == "interpreted":  # as `auto` chooses on a GPU
            monkeypatch.setenv("COLOFAST_VERIFY", "0")
            monkeypatch.setattr(dispatch, "_preferred", lambda x: "triton")
            dispatch.forget_plans()
            stack.callback(dispatch.forget_plans)
        stack.enter_context(colofast.backend("torch" if backend == "torch" else "auto"))
        found = PARTS[part](patched, inputs)
    for ours, theirs in zip(found, expected, strict=True):
        assert checks.relative_error(ours, theirs) < (5e-2 if part in IN_HALF else 1e-3)


@pytest.mark.parametrize("family", BUILDERS)
def test_every_forward_keeps_its_signature(family):
    plain, patched, _ = pair(family)
    for ours, theirs in zip(patched.modules(), plain.modules(), strict=True):
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


def ops_called(model, inputs):
    names = []
    with dispatch.observing(lambda name, *_: names.append(name)):
        run(model, inputs)
    return names


def scaled(method):
    """Changes a method's tensor, and leaves any other result."""

    @functools.wraps(method)
    def replaced(*arguments, **options):
        result = method(*arguments, **options)
        return 1.5 * result if isinstance(result, torch.Tensor) else result

    return replaced


@torch.no_grad()
@pytest.mark.parametrize("family", BUILDERS)
def test_a_method_that_is_replaced_on_any_class_is_run_until_it_is_put_back(family):
    plain, patched, inputs = pair(family)
    fused, classes = ops_called(patched, inputs), {original_class(module) for module in patched.modules()}
    targets = [
        (cls, name) for cls in classes for name in ("forward", "_conv_forward", "b_splines") if name in vars(cls)
    ]
    for cls, name in [*targets, (AttnProcessor2_0, "__call__")]:
        with mock.patch.object(cls, name, scaled(vars(cls)[name])):
            assert checks.relative_error(run(patched, inputs), run(plain, inputs)) < 1e-3, (cls, name)
    assert ops_called(patched, inputs) == fused != []


@torch.no_grad()
@pytest.mark.parametrize("family", BUILDERS)
def test_methods_that_were_replaced_before_patching_are_run(family):
    plain, _, inputs = pair(family)
    patched = copy.deepcopy(plain)
    with ExitStack() as stack:
        for cls in {type(module) for module in plain.modules() if "forward" in vars(type(module))}:
            stack.enter_context(mock.patch.object(cls, "forward", scaled(cls.forward)))
        colofast.patching.apply.swap_layers(patched)
        assert checks.relative_error(run(patched, inputs), run(plain, inputs)) < 1e-3


def function_for_a_layer(layer):
    for name in ("nonlinearity", "base_activation"):
        if layer._modules.pop(name, None) is not None:
            setattr(layer, name, torch.tanh)


def norm_without_a_bias(layer):
    if type(layer) is nn.GroupNorm:
        layer.bias = None


def activation_in_place(layer):
    if type(layer) is nn.SiLU:
        layer.inplace = True


def only_cross_attention(layer):
    if getattr(layer, "attn2", None) is not None and getattr(layer, "norm_type", None) == "ada_norm_single":
        layer.only_cross_attention = True


@torch.no_grad()
@pytest.mark.parametrize("edit", [function_for_a_layer, norm_without_a_bias, activation_in_place, only_cross_attention])
@pytest.mark.parametrize("family", BUILDERS)
def test_a_layer_that_is_edited_after_patching_is_obeyed(family, edit):
    plain, patched, inputs = pair(family)
    found, expected = (run(model.apply(edit), copy.deepcopy(inputs)) for model in (patched, plain))
    assert checks.relative_error(found, expected) < 1e-3


@torch.no_grad()
def test_a_forward_that_is_replaced_after_compiling_is_run():
    plain, patched, inputs = pair("kan")
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="eager")
    compiled(*inputs)
    for model in plain, patched:
        model[0].base_activation.forward = torch.tanh
    assert checks.relative_error(compiled(*inputs), plain(*inputs)) < 1e-3


def hook_every_layer(model):
    def change(module, arguments, result):
        return 0.9 * result if isinstance(result, torch.Tensor) else None

    handles = [module.register_forward_hook(change) for module in model.modules()]
    return lambda: [handle.remove() for handle in handles]


def wrap_every_layer(model):
    saved = {module: module.forward for module in model.modules() if not isinstance(module, nn.ModuleList)}
    for module, forward in saved.items():
        module.forward = (
            scaled(forward) if isinstance(module, nn.Linear | nn.Conv2d | nn.SiLU) else functools.partial(forward)
        )
    return lambda: [setattr(module, "forward", forward) for module, forward in saved.items()]


def offload(model):
    cpu_offload(model, torch.device("cpu"))
    return lambda: remove_hook_from_module(model, recurse=True)


def add_lora(model):
    targets = {name: layer for name, layer in model.named_modules() if type(layer) in (nn.Linear, nn.Conv2d)}
    if not targets:
        pytest.skip("the plain model has no layer for LoRA")
    torch.manual_seed(1)
    inject_adapter_in_model(LoraConfig(r=2, init_lora_weights=False, target_modules=list(targets)), model)
    return lambda: [model.set_submodule(name, layer) for name, layer in targets.items()]


@torch.no_grad()
@pytest.mark.parametrize("add", [hook_every_layer, wrap_every_layer, offload, add_lora])
@pytest.mark.parametrize("family", BUILDERS)
def test_what_is_added_is_run_and_removing_it_restores_fusion(family, add):
    plain, patched, inputs = pair(family)
    fused, before = ops_called(patched, inputs), run(plain, inputs)
    add(plain)
    remove = add(patched)
    assert checks.relative_error(run(patched, inputs), run(plain, inputs)) < 1e-3
    remove()
    assert ops_called(patched, inputs) == fused != []
    assert checks.relative_error(run(patched, inputs), before) < 1e-3
