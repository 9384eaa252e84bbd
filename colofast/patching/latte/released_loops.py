"""The released models' loops over their blocks, without the transposes around each temporal one.

`latte_img` and `EnDora_img` train on videos and still images together. Each sample's last `use_image_num` frames are
the images, which have labels of their own and skip the temporal blocks.
"""

import inspect
from collections.abc import Collection
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from colofast.patching.latte.blocks import MODEL_GAIN, TakesFrames, add_frame_positions, takes_frames
from colofast.patching.recognise import Miniature, Stub, argument_names, decide
from colofast.patching.swap import Decision, Leave, Patched, Swap, original_class

MODEL = ("x_embedder", "t_embedder", "pos_embed", "temp_embed", "blocks", "final_layer", "unpatchify", "extras")
_OPTIONAL = ("y_embedder", "text_embedding_projection", "training", "out_channels", "patch_size")
_ENDORA = ("pooling", "linear", "linear_2", "cov")  # used only when image features are passed in
_FEATURE_COLUMNS = 16  # of the patches in each of Endora's image features

Options = dict[str, Any]  # the arguments after x and t, by name


class FusedModel(Patched):
    """Latte and Endora, for videos alone."""

    x_embedder: nn.Module
    t_embedder: nn.Module
    y_embedder: nn.Module
    final_layer: nn.Module
    blocks: nn.ModuleList
    pos_embed: Tensor
    temp_embed: Tensor
    unpatchify: Any
    extras: int
    _known_options: ClassVar[tuple[str, ...]] = ("y", "use_fp16")
    _defaults: ClassVar[Options]

    def __init_subclass__(cls) -> None:
        # Each release orders the arguments after (self, x, t) differently.
        super().__init_subclass__()
        if hasattr(cls, "_swapped_from"):
            parameters = list(inspect.signature(cls._swapped_from[1].forward).parameters.values())
            cls._defaults = {parameter.name: parameter.default for parameter in parameters[3:]}

    def forward(self, x: Tensor, t: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Anything unusual, bad input too, is for the model's own forward; its blocks are still the fused ones.
        given = dict(zip(self._defaults, args, strict=False), **kwargs)
        options = self._defaults | given
        if (
            len(given) == len(args) + len(kwargs)
            and all(name in self._known_options or self._is_default(name, value) for name, value in given.items())
            and x.dim() == 5
            and x.shape[0] > 0
            and self._serves(x.shape[1] - self.temp_embed.shape[1], options)
            and all(takes_frames(block) for index, block in enumerate(self.blocks) if index % 2)
        ):
            return self._fused_forward(x, t, options)
        return super().forward(x, t, *args, **kwargs)

    def _is_default(self, name: str, value: object) -> bool:
        return name in self._defaults and type(value) is type(self._defaults[name]) and value == self._defaults[name]

    def _serves(self, images: int, options: Options) -> bool:
        return images == 0

    def _fused_forward(self, x: Tensor, t: Tensor, options: Options) -> Any:
        return self._denoise(x, t, options)[0]

    def _denoise(
        self, x: Tensor, t: Tensor, options: Options, taps: Collection[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """The prediction, and the outputs of the spatial blocks numbered in `taps`."""
        batch, total = x.shape[:2]
        frames = self.temp_embed.shape[1]
        x = x.half() if options["use_fp16"] else x
        tokens = self.x_embedder(x.flatten(0, 1)) + self.pos_embed  # (B * total, P, D) from here to the end
        spatial_c, temporal_c = self._conditions(t, options, frames, total)
        tapped = []
        for index, block in enumerate(self.blocks):
            if index % 2 == 0:
                tokens = block(tokens, spatial_c)
                if index // 2 in taps:
                    tapped.append(tokens)
                continue
            if total > frames:
                videos, images = tokens.unflatten(0, (batch, total)).split([frames, total - frames], dim=1)
                tokens = videos.flatten(0, 1)
            if index == 1:
                tokens = add_frame_positions(tokens, self.temp_embed, frames)
            tokens = block(tokens, temporal_c, frames)
            if total > frames:
                tokens = torch.cat([tokens.unflatten(0, (batch, frames)), images], dim=1).flatten(0, 1)
        return self.unpatchify(self.final_layer(tokens, spatial_c)).unflatten(0, (batch, total)), tapped

    def _conditions(self, t: Tensor, options: Options, frames: int, total: int) -> tuple[Tensor, Tensor]:
        """For every frame and image, (B * total, D), and for the videos' frames alone, (B * frames, D)."""
        time = self.t_embedder(t, use_fp16=options["use_fp16"])
        c = time + self.y_embedder(options["y"], self.training) if self.extras == 2 else time
        temporal = c.repeat_interleave(frames, dim=0)
        if total == frames:
            return temporal, temporal
        if self.extras != 2:
            return c.repeat_interleave(total, dim=0), temporal
        # A call for each sample, as released: its images' labels are dropped together.
        labels = torch.cat([self.y_embedder(row.reshape(1, -1), self.training) for row in options["y_image"]])
        return torch.cat([temporal.unflatten(0, (-1, frames)), time[:, None] + labels], dim=1).flatten(0, 1), temporal


class FusedJointModel(FusedModel):
    """`latte_img`."""

    _known_options = (*FusedModel._known_options, "y_image", "use_image_num")

    def _serves(self, images: int, options: Options) -> bool:
        if images < 0 or images != options["use_image_num"]:
            return False
        # The release reads the images' labels in training, and only then.
        return self.extras != 2 or self.training == (images > 0)


class FusedJointEndora(FusedJointModel):
    """`EnDora_img`, which also returns DINO's features at the tokens' size, and its own to match them with."""

    cov: nn.Module
    _known_options = (*FusedJointModel._known_options, "attentions", "special_list", "mode")

    def _serves(self, images: int, options: Options) -> bool:
        return super()._serves(images, options) and (options["attentions"] is None or options["mode"] == "type_cnn")

    def _fused_forward(self, x: Tensor, t: Tensor, options: Options) -> Any:
        if options["attentions"] is None:
            return self._denoise(x, t, options)[0], None, None
        priors = self.cov(torch.cat(options["attentions"]).mT.unflatten(2, (-1, _FEATURE_COLUMNS)).contiguous())
        output, tapped = self._denoise(x, t, options, options["special_list"])
        return output, priors.flatten(2).mT, torch.cat(tapped)


def plan_loop(model: nn.Module) -> Decision:
    """For a model whose temporal blocks can all take `frames`."""
    arguments = set(argument_names(original_class(model)))
    if not arguments.issuperset(FusedModel._known_options):
        return Leave(model, "its forward does not take y and use_fp16, so the transposes stay")
    objections = []
    for mixin, shrinks in _LOOPS:
        if arguments.issuperset(mixin._known_options):
            decision = decide(model, mixin, MODEL_GAIN, MODEL + _OPTIONAL + _ENDORA, *shrinks)
            if isinstance(decision, Swap):
                return decision
            objections.append(decision.detail)
    return Leave(model, f"{objections[0]}, so the transposes stay")


# Miniatures. Every axis has its own size, so that mixing two of them up shows.


class _Mixer(TakesFrames):
    """Stands for a block: its result depends on its depth, its conditioning, and the axis along which it mixes."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.depth = depth

    def takes_frames(self) -> bool:
        return True

    def forward(self, x: Tensor, c: Tensor, frames: int | None = None) -> Tensor:
        sequences = x if frames is None else x.unflatten(0, (-1, frames))
        return x + 0.1 * (sequences.cumsum(1).reshape(x.shape).tanh() + c[:, None] + self.depth).sin()


def _small_model(model: Any, images: int = 0, **keywords: Any) -> Miniature:
    batch, frames, side, width = 2, 3, 4, 8  # 2 x 2 patches of 2 channels fill the width exactly
    x, t, y = torch.randn(batch, frames + images, 2, side, side), torch.tensor([1, 4]), torch.tensor([3, 0])
    times, labels = torch.randn(2, 5, width), torch.randn(2, 5, width)
    attributes = {
        # Gradients are compared at the two tables, since the one that reaches x is rounded to fp16 on the way.
        "x_embedder": Stub(lambda images: images.detach().reshape(-1, side, width), patch_size=(2, 2)),
        "t_embedder": Stub(lambda t, use_fp16=False: times[int(use_fp16), t]),
        "y_embedder": Stub(lambda y, train: labels[int(train), y]),
        "pos_embed": nn.Parameter(torch.randn(1, side, width)),
        "temp_embed": nn.Parameter(torch.randn(1, frames, width)),
        "blocks": nn.ModuleList(_Mixer(depth) for depth in range(len(model.blocks))),
        "final_layer": _Mixer(-1),
        "cov": nn.Conv2d(3, width, 2, stride=2),
        "out_channels": 2,
        "patch_size": 2,
    }
    return Miniature(attributes, [x, t], [{"y": y, "use_fp16": half, **keywords} for half in (False, True)])


def _small_joint_videos(model: Any) -> Miniature:
    return _small_model(model)._replace(training=(False,) if model.extras == 2 else (False, True))


def _small_joint_model(model: Any, **keywords: Any) -> Miniature:
    small = _small_model(model, 5, use_image_num=5, y_image=list(torch.randint(5, (2, 5))), **keywords)
    return small._replace(training=(True,) if model.extras == 2 else (False, True))


def _small_joint_endora(model: Any) -> Miniature:
    features = list(torch.randn(2, 5, 4 * _FEATURE_COLUMNS, 3))
    return _small_joint_model(model, attentions=features, special_list=[0, 2], mode="type_cnn")


_LOOPS = (  # from the one that serves the most calls
    (FusedJointEndora, (_small_joint_videos, _small_joint_model, _small_joint_endora)),
    (FusedJointModel, (_small_joint_videos, _small_joint_model)),
    (FusedModel, (_small_model,)),
)
