"""Sampling DepthPilot: a depth sequence and a reference image in, uint8 frames out."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from colofast.data.dataset import DEFAULT_FPS
from colofast.models import DepthPilot, DepthPilotConfig, FrameCodec, latent_size
from colofast.models.codec import with_channels_last
from colofast.models.depth_estimator import DepthEstimator
from colofast.models.depthpilot import MOTION_BUCKET, NOISE_AUG_STRENGTH, added_time_ids
from colofast.models.image_encoder import ImageEncoder
from colofast.pipelines.base import Clips, Pipeline, check_clip_count, check_guidance, count_clips, sampling_bar
from colofast.pipelines.colodiff import MAX_FRAMES, Callback
from colofast.pipelines.decoding import Decoding, empty_video
from colofast.pipelines.depthpilot_inputs import Source, depth_sources, load_depth, load_images, stack_depth
from colofast.pipelines.depthpilot_step import GuidedEulerStep
from colofast.pipelines.depthpilot_storage import (
    FrozenParts,
    SavedDepthPilot,
    load_depthpilot,
    open_base,
    save_depthpilot,
)
from colofast.sampling import Generators, GraphCache, History, check_sampler, draw_noise
from colofast.sampling.euler import input_scale, karras_sigmas, timestep_of
from colofast.sampling.second_order import SECOND_ORDER, slope_weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DepthClips(Clips):
    depth: np.ndarray | None  # fp32 (clips, frames, height, width), normalised, as the model was given it

    def side_by_side(self) -> np.ndarray:
        """uint8 (clips, frames, height, 2 width, 3): the depth in grey, nearer being brighter, then the video."""
        if self.depth is None:
            raise ValueError("these clips were made without depth, so there is none to show")
        grey = np.rint(127.5 * (1 - self.depth.clip(-1, 1))).astype(np.uint8)
        return np.concatenate([grey[..., None].repeat(3, -1), self.frames], axis=3)


def check_parts_fit(config: DepthPilotConfig, codec: FrameCodec, encoder: ImageEncoder) -> None:
    if (config.channels, config.downscale) != (codec.channels, codec.downscale):
        raise ValueError(
            f"the model takes {config.channels} channels at 1/{config.downscale} size, "
            f"and the VAE {codec.name} gives {codec.channels} at 1/{codec.downscale}"
        )
    if config.embedding_width != encoder.width:
        raise ValueError(
            f"the model takes an image embedding of width {config.embedding_width}, "
            f"and the image encoder {encoder.name} gives {encoder.width}"
        )


class DepthPilotPipeline(Pipeline):
    """A model, its VAE and its image encoder. On a GPU, each step and each decoded chunk replays a CUDA graph."""

    SAMPLERS = ("euler", SECOND_ORDER)

    def __init__(
        self,
        model: DepthPilot,
        codec: FrameCodec,
        image_encoder: ImageEncoder,
        fps: float = DEFAULT_FPS,
        *,
        cuda_graphs: bool = True,
    ) -> None:
        check_parts_fit(model.config, codec, image_encoder)
        self.model, self.codec, self.image_encoder, self.fps = with_channels_last(model), codec, image_encoder, fps
        self.cuda_graphs = cuda_graphs
        self.step, self.decoder_graphs = GuidedEulerStep(model), GraphCache()

    @classmethod
    def from_svd(cls, name: str | Path, **changes: Any) -> Self:
        """A fresh DepthPilot on an SVD pipeline's folder or Hub id. `changes` are fields of `DepthPilotConfig`."""
        model, parts, fps = open_base(name)
        return cls(model.adapted(**{"pda": True, "asd": True} | changes).eval(), *parts.load(), fps)

    @classmethod
    def from_folder(
        cls,
        folder: Path,
        base: str | Path | None = None,
        vae: str | Path | None = None,
        image_encoder: str | Path | None = None,
    ) -> Self:
        model, parts, fps = load_depthpilot(folder, base)
        return cls(model.eval(), *parts.replaced(vae=vae, image_encoder=image_encoder).load(), fps)

    def _move(self, device: torch.device, dtype: torch.dtype | None) -> None:
        self.step = GuidedEulerStep(self.model)  # without its graphs, and the weights that it derived
        self.decoder_graphs.clear()
        super()._move(device, dtype)

    def save_pretrained(self, folder: str | Path, overwrite: bool = False, *, adapter: bool = False) -> None:
        """Save the whole model, or with `adapter` all but its base's UNet. The frozen parts are recorded by name."""
        saved = SavedDepthPilot(self.model, FrozenParts.of(self.codec, self.image_encoder), self.fps)
        save_depthpilot(folder, saved, adapter, overwrite)

    @torch.inference_mode(False)  # the step keeps tensors from one call to the next, and writes to them
    @torch.no_grad()
    def __call__(
        self,
        depth: Source | Sequence[Source] | None = None,
        image: Source | Sequence[Source] | None = None,
        *,
        inverse_depth: bool | None = None,
        depth_model: str | Path | DepthEstimator | None = None,
        depth_start: int = 0,
        height: int | None = None,
        width: int | None = None,
        num_frames: int | None = None,
        num_inference_steps: int = 25,
        guidance_scale: float = 3.0,
        min_guidance_scale: float = 1.0,
        sampler: str = SAMPLERS[0],
        motion_bucket_id: int = MOTION_BUCKET,
        noise_aug_strength: float = NOISE_AUG_STRENGTH,
        num_clips: int | None = None,
        generator: Generators = None,
        latents: Tensor | None = None,
        callback_on_step_end: Callback | None = None,
        progress: bool = True,
    ) -> DepthClips:
        """Generate clips. `depth` and `image` are paths or arrays: one for all clips, or a list with one for each.

        With `depth_model`, `depth` is colour video to estimate it from. Guidance rises from `min_guidance_scale` at
        the first frame to `guidance_scale` at the last. `latents` is the starting noise, of unit variance.
        """
        sigmas = karras_sigmas(num_inference_steps)
        check_sampler(sampler, self.SAMPLERS)
        check_guidance(guidance_scale)
        check_guidance(min_guidance_scale)
        if not (math.isfinite(motion_bucket_id) and 0 <= noise_aug_strength < math.inf):
            raise ValueError(f"motion_bucket_id {motion_bucket_id} or noise_aug_strength {noise_aug_strength} is wrong")
        frames, size = self.clip_size(num_frames, height, width, latents)
        images = None if image is None else load_images(image, size)
        if images is None and self.model.config.reference_latent:
            raise ValueError("this model starts its clip from the reference image; give one with --image (image=)")
        maps = self._depth(depth, frames, depth_start, size, inverse_depth, depth_model)

        frames = frames or (self.model.config.frames if maps is None else maps.shape[1])
        several = [list(each) for each in (maps, images) if each is not None and len(each) > 1]
        clips = count_clips(num_clips, *several, latents, generator)
        check_clip_count(clips, frames, *size)
        if wrong := [len(each) for each in several if len(each) != clips]:
            raise ValueError(f"got depth or images for {wrong[0]} clips, to make {clips}; give one, or one for each")
        shape = (clips, frames, self.codec.channels, *(side // self.codec.downscale for side in size))
        if latents is not None and latents.shape != shape:
            raise ValueError(f"latents must be shaped {shape}, not {tuple(latents.shape)}")

        guidance = torch.linspace(min_guidance_scale, guidance_scale, frames)
        passes = 2 if images is not None and (guidance != 1).any() else 1
        with torch.autocast(self.device.type, enabled=False):  # a caller's autocast would freeze into the graphs
            embedding, reference = self._encode_images(images, shape, passes, noise_aug_strength, generator)
            time_ids = torch.tensor([added_time_ids(self.fps, motion_bucket_id, noise_aug_strength)] * len(embedding))
            conditions = [guidance, time_ids, reference, *self._encode_depth(maps, clips, passes)]
            noise = draw_noise(shape, generator, self.device) if latents is None else latents
            clean = self._denoise(noise, sigmas, sampler, embedding, conditions, callback_on_step_end, progress)
            video = self._decode(clean)
        return DepthClips(video, clean, self.fps, None if maps is None else np.broadcast_to(maps, video.shape[:4]))

    def clip_size(
        self, frames: int | None, height: int | None, width: int | None, latents: Tensor | None
    ) -> tuple[int | None, tuple[int, int]]:
        """The number of frames, unless the depth is to decide it, and (height, width)."""
        scale = self.codec.downscale
        default = trained = tuple(side * scale for side in self.model.config.latent_size)
        if latents is not None and latents.ndim == 5:
            frames, default = frames or latents.shape[1], tuple(side * scale for side in latents.shape[3:])
        size = (default[0] if height is None else height, default[1] if width is None else width)
        latent_size(*size, scale, 1)
        if frames is not None and not 1 <= frames <= MAX_FRAMES:
            raise ValueError(f"the number of frames must be from 1 to {MAX_FRAMES}, not {frames}")
        if size != trained:
            warnings.warn(
                f"this model was trained at {trained[1]}x{trained[0]}, so expect poor video; fine-tune it with "
                f"`colofast train depthpilot VIDEOS --init MODEL --size {size[1]}x{size[0]} -o RUN`",
                stacklevel=5,
            )
        return frames, size

    def _depth(
        self, depth: Any, frames: int | None, start: int, size: tuple[int, int], inverse: bool | None, estimator: Any
    ) -> np.ndarray | None:
        """Normalised (1 or clips, F, H, W). Unless `frames` says, F is what there is, up to the trained length."""
        config = self.model.config
        if depth is None:
            if config.pda or estimator:
                raise ValueError("give a depth sequence with --depth (depth=), or a video there and --depth-model")
            return None
        if start < 0:
            raise ValueError(f"depth_start must be 0 or more, not {start}")
        if isinstance(estimator, str | Path):
            estimator = DepthEstimator.load(estimator).to(self.device)
        window = slice(start, start + (frames or config.frames))
        sources = depth_sources(depth, estimated=estimator is not None)
        maps = stack_depth([load_depth(source, window, size, inverse, estimator) for source in sources], frames)
        if isinstance(depth, str | Path):  # it may hold many more
            logger.info("Using frames %d to %d of the depth", start, start + maps.shape[1] - 1)
        if not config.pda:
            warnings.warn("this model was trained without depth, and ignores it; train its second stage", stacklevel=5)
        return maps

    def _encode_images(
        self, images: np.ndarray | None, shape: tuple[int, ...], passes: int, noise: float, generator: Generators
    ) -> tuple[Tensor, Tensor]:
        """The embedding (passes * clips, 1, width) and the reference's latent. Both are zero for the null pass."""
        clips, _, *frame = shape
        embedding = torch.zeros(passes * clips, 1, self.image_encoder.width, device=self.device, dtype=self.dtype)
        reference = torch.zeros(passes * clips, *frame, device=self.device)
        if images is not None:
            pixels = torch.from_numpy(images).to(self.device)
            embedding[:clips, 0] = self.image_encoder(pixels)
            if self.model.config.reference_latent:
                grain = draw_noise((clips, 3, *images.shape[1:3]), generator, self.device).permute(0, 2, 3, 1)
                reference[:clips] = self.codec.unscale(self.codec.encode(pixels + 127.5 * noise * grain)[0])
        return embedding, reference

    def _encode_depth(self, maps: np.ndarray | None, clips: int, passes: int) -> list[Tensor]:
        """The features, if the model takes any. The null pass has them too: guidance is on the image alone."""
        if maps is None or not self.model.config.pda:
            return []
        features = [self.model.encode_depth(clip[None]) for clip in torch.from_numpy(maps).to(self.device)]
        return [torch.cat(features * (passes * clips // len(maps)))]

    def _denoise(
        self,
        noise: Tensor,
        sigmas: Tensor,
        sampler: str,
        embedding: Tensor,
        conditions: list[Tensor],
        callback: Callback | None,
        progress: bool,
    ) -> Tensor:
        slopes, history = slope_weights(sigmas.tolist()), History()
        timesteps, sigmas = timestep_of(sigmas[:-1]).tolist(), sigmas.to(self.device)
        conditions = [condition.to(self.device) for condition in conditions]
        latents = noise.to(self.device, torch.float32) / input_scale(sigmas[0])
        step = self.step.bind(self.model, embedding, self.cuda_graphs)
        with sampling_bar(timesteps, progress) as bar:
            for index, timestep in enumerate(bar):
                latents, clean = step(latents, sigmas[index : index + 2], *conditions)
                if sampler == SECOND_ORDER:
                    latents = history.corrected(latents, clean, slopes[index])
                if callback is not None:
                    latents = (callback(self, index, timestep, {"latents": latents}) or {}).get("latents", latents)
                    step = self.step.bind(self.model, embedding, self.cuda_graphs)  # it may have changed the model too
        return latents

    def _decode(self, latents: Tensor) -> np.ndarray:
        """Clip by clip, because SVD's decoder would blend one into the next."""
        video, graphs = empty_video(self.codec, latents.shape), self.decoder_graphs if self.cuda_graphs else None
        for clip, destination in zip(latents.split(1), video.split(1), strict=True):
            Decoding(self.codec, graphs, clip, destination).frames()
        return video.numpy()
