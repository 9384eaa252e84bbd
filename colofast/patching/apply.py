"""`patch` and `unpatch`: walk a model, ask each family, swap classes."""

import warnings

from torch import nn
from torch.nn.utils import parametrize

from colofast.patching.families import FAMILIES
from colofast.patching.report import UNKNOWN, Layer, PatchReport
from colofast.patching.swap import Decision, Leave, Patched, Swap, is_pinned, original_class, patched_class, set_class


def patch(model: object) -> PatchReport:
    """Makes the layers of `model` that colofast recognises run on its kernels, in place.

    Parameters, buffers and the state dict are untouched. Patching twice changes nothing.

    Args:
        model: An `nn.Module`, or a pipeline whose attributes are modules.

    Returns:
        A report of the layers that were swapped, and of those that were left and why. If nothing was patched, the
            report is false and a warning says so.

    Example:
        ```python
        vae = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
        print(colofast.patch(vae))
        ```
    """
    report = swap_layers(model)
    if not report:
        warnings.warn(f"colofast.patch({type(model).__name__}): {report}", stacklevel=2)
    return report


def unpatch(model: object) -> list[str]:
    """Gives every patched layer its own class back, in place.

    Args:
        model: An `nn.Module`, or a pipeline whose attributes are modules.

    Returns:
        The names of the layers that were restored.

    Example:
        >>> colofast.unpatch(torch.nn.Linear(2, 2))
        []
    """
    patched = {name: module for name, module in named_modules(model).items() if isinstance(module, Patched)}
    for name, module in patched.items():
        if is_pinned(module):
            raise ValueError(
                f"cannot unpatch {name or 'the model'!r}: its patched forward has since been wrapped by other code, "
                "such as a diffusers hook; remove that wrapper first"
            )
    for module in patched.values():
        module.before_unpatch()
        set_class(module, original_class(module))
    return list(patched)


def named_modules(model: object) -> dict[str, nn.Module]:
    """Every module of a model or a pipeline, once each, parents first."""
    if isinstance(model, nn.Module):
        return dict(model.named_modules())
    attributes = getattr(model, "__dict__", {})
    seen: set[nn.Module] = set()
    modules = {
        name: module
        for prefix, part in attributes.items()
        if isinstance(part, nn.Module)
        for name, module in part.named_modules(seen, prefix)
    }
    if not modules:
        raise ValueError(f"expected a torch.nn.Module or a pipeline that holds one, got {type(model).__name__}")
    return modules


def swap_layers(model: object) -> PatchReport:
    """`patch` without its warning."""
    modules = named_modules(model)
    # Everything is decided before anything changes, so an error cannot leave a model half patched.
    decisions = {
        id(decision.module): _vetted(decision)
        for module in modules.values()
        for family in FAMILIES
        for decision in family(module)
    }
    accounted_for = {id(inner) for decision in decisions.values() for inner in decision.module.modules()}
    report = PatchReport()
    for name, module in modules.items():
        decision, kind = decisions.get(id(module)), type(module).__name__
        if isinstance(module, Patched):
            report.already_patched.append(Layer(name, kind, "by an earlier call"))
        elif isinstance(decision, Swap):
            set_class(module, patched_class(decision.mixin, type(module)))
            report.swapped.append(Layer(name, kind, decision.detail))
        elif decision is not None:
            report.left.append(Layer(name, kind, decision.detail))
        elif id(module) not in accounted_for and next(module.children(), None) is None:
            report.left.append(Layer(name, kind, UNKNOWN))
    return report


def _vetted(decision: Decision) -> Decision:
    """Overrules a swap that would have no effect, or would get in the way of another library's."""
    module = decision.module
    if isinstance(decision, Swap) and is_pinned(module):
        return Leave(module, "other code has replaced its forward; patch the model before adding such wrappers")
    if isinstance(decision, Swap) and parametrize.is_parametrized(module):
        return Leave(module, "it is parametrized; patch the model before registering parametrizations")
    return decision
