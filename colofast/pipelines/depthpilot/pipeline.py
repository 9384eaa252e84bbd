"""Sampling DepthPilot: a depth sequence and a reference image in, uint8 frames out."""

import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from colofast.models import DepthPilot, DepthPilotConfig, FrameCodec
from colofast.models.codec import with_channels_last
from colofast.models.depthpilot.depth_estimator import DepthEstimator
from colofast.models.depthpilot.image_encoder import ImageEncoder
from colofast.models.depthpilot.model import MOTION_BUCKET, NOISE_AUG_STRENGTH, added_time_ids
from colofast.models.depthpilot.temporal_codec import TemporalCodec
from colofast.options import DEFAULT_FPS
from colofast.pipelines.base import Clips, check_guidance, count_clips
from colofast.pipelines.decoding import Decoding, empty_video
from colofast.pipelines.depthpilot.inputs import Source, depth_sources, load_depth, load_images, stack_depth
from colofast.pipelines.depthpilot.step import GuidedEulerStep
from colofast.pipelines.diffusion import Callback, DiffusionPipeline
from colofast.progress import progress_bar
from colofast.sampling import Generators, GraphCache, History, check_sampler, draw_noise
from colofast.sampling.euler import input_scale, karras_sigmas, timestep_of
from colofast.sampling.second_order import SECOND_ORDER, slope_weights
from colofast.specs.depthpilot import SPEC, DepthPilotSampling
from colofast.store import SavedModel, open_base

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


def load_parts(names: Mapping[str, str | None]) -> tuple[FrameCodec, ImageEncoder]:
    """A part with no name of its own is that of the SVD pipeline."""
    svd, vae, encoder = names["svd"], names["vae"], names["image_encoder"]
    if not (svd or (vae and encoder)):
        raise ValueError("the model names no VAE and image encoder, nor an SVD pipeline to take them from")
    codec = FrameCodec.load(vae) if vae else TemporalCodec.load(str(svd))
    return codec, ImageEncoder.load(encoder or str(svd), in_svd=not encoder)


def names_of_parts(codec: FrameCodec, encoder: ImageEncoder) -> dict[str, str | None]:
    vae = None if isinstance(codec, TemporalCodec) else codec.name
    svd = codec.name if vae is None else encoder.name if encoder.in_svd else None
    return {"svd": svd, "vae": vae, "image_encoder": None if encoder.in_svd else encoder.name}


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


class DepthPilotPipeline(DiffusionPipeline):
    """A DepthPilot, its VAE and its image encoder."""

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
        model, parts, fps = open_base(name, SPEC)
        return cls(model.adapted(**{"pda": True, "asd": True} | changes).eval(), *load_parts(parts), fps)

    @classmethod
    def from_saved(cls, saved: SavedModel) -> Self:
        return cls(saved.model.eval(), *load_parts(saved.parts), saved.fps)

    def part_names(self) -> dict[str, str | None]:
        return names_of_parts(self.codec, self.image_encoder)

    def _move(self, device: torch.device, dtype: torch.dtype | None) -> None:
        self.step = GuidedEulerStep(self.model)  # without its graphs, and the weights that it derived
        self.decoder_graphs.clear()
        super()._move(device, dtype)

    @torch.inference_mode(False)  # the step keeps tensors from one call to the next, and writes to them
    @torch.no_grad()
    def __call__(
        self,
        depth: Source | Sequence[Source] | None = None,
        image: Source | Sequence[Source] | None = None,
        *,
        inverse_depth: bool | None = None,
        depth_model: str | Path | DepthEstimator | None = None,
        depth_start: int = DepthPilotSampling.depth_start,
        height: int | None = None,
        width: int | None = None,
        num_frames: int | None = None,
        num_inference_steps: int = DepthPilotSampling.steps,
        guidance_scale: float = DepthPilotSampling.guidance,
        min_guidance_scale: float = 1.0,
        sampler: str = DepthPilotSampling.sampler,
        motion_bucket_id: int = MOTION_BUCKET,
        noise_aug_strength: float = NOISE_AUG_STRENGTH,
        num_clips: int | None = None,
        generator: Generators = None,
        latents: Tensor | None = None,
        callback_on_step_end: Callback | None = None,
        progress: bool = True,
    ) -> DepthClips:
        """Generates clips. The arguments that are not described here are those of `ColoDiffPipeline`.

        Args:
            depth: A path or an array (frames, height, width), for all clips, or a list with one for each.
            image: The reference, as a path, a PIL image or uint8 (height, width, 3), or a list of those.
            inverse_depth: Whether larger values mean nearer.
            depth_model: An estimator, or its folder or Hub id. `depth` is then colour video.
            depth_start: The first frame of `depth` to use.
            num_frames: By default as many as the depth has, up to the model's own number.
            guidance_scale: That of the last frame.
            min_guidance_scale: That of the first frame; it rises from there.
            sampler: "euler" or "dpm++".
            motion_bucket_id: SVD's condition for the amount of motion.
            noise_aug_strength: SVD's condition for the noise on the reference.
            latents: The starting noise, of unit variance.

        Returns:
            `Clips`, with the normalised `depth` and a method `side_by_side()`.
        """
        sigmas = karras_sigmas(num_inference_steps)
        check_sampler(sampler, SPEC.samplers)
        check_guidance(guidance_scale)
        check_guidance(min_guidance_scale)
        if not (math.isfinite(motion_bucket_id) and 0 <= noise_aug_strength < math.inf):
            raise ValueError(f"motion_bucket_id {motion_bucket_id} or noise_aug_strength {noise_aug_strength} is wrong")
        asked = self.clip_size(num_frames, height, width, latents)
        self.warn_if_untrained(self.clip_size(), (self.model.config.frames, *asked[1:]))
        frames, size = None if num_frames is None and latents is None else asked[0], asked[1:]  # or the depth decides
        images = None if image is None else load_images(image, size)
        if images is None and self.model.config.reference_latent:
            raise ValueError("this model starts its clip from the reference image; give one with --image (image=)")
        maps = self._depth(depth, frames, depth_start, size, inverse_depth, depth_model)

        frames = frames or (self.model.config.frames if maps is None else maps.shape[1])
        several = [list(each) for each in (maps, images) if each is not None and len(each) > 1]
        clips = count_clips(num_clips, *several, latents, generator)
        shape = self.latent_shape(clips, (frames, *size), latents)
        if wrong := [len(each) for each in several if len(each) != clips]:
            raise ValueError(f"got depth or images for {wrong[0]} clips, to make {clips}; give one, or one for each")

        guidance = torch.linspace(min_guidance_scale, guidance_scale, frames)
        passes = 2 if images is not None and (guidance != 1).any() else 1
        with self.sampling():
            embedding, reference = self._encode_images(images, shape, passes, noise_aug_strength, generator)
            time_ids = torch.tensor([added_time_ids(self.fps, motion_bucket_id, noise_aug_strength)] * len(embedding))
            conditions = [guidance, time_ids, reference, *self._encode_depth(maps, clips, passes)]
            noise = draw_noise(shape, generator, self.device) if latents is None else latents
            clean = self._denoise(noise, sigmas, sampler, embedding, conditions, callback_on_step_end, progress)
            video = self._decode(clean)
        return DepthClips(video, clean, self.fps, None if maps is None else np.broadcast_to(maps, video.shape[:4]))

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
                with nullcontext() if self.device.type == "cpu" else self.codec.upcast_encoder():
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
        with progress_bar("Sampling", len(timesteps), show=progress, lasting=False) as step_done:
            for index, timestep in enumerate(timesteps):
                latents, clean = step(latents, sigmas[index : index + 2], *conditions)
                if sampler == SECOND_ORDER:
                    latents = history.corrected(latents, clean, slopes[index])
                if callback is not None:
                    latents = (callback(self, index, timestep, {"latents": latents}) or {}).get("latents", latents)
                    step = self.step.bind(self.model, embedding, self.cuda_graphs)  # it may have changed the model too
                step_done()
        return latents

    def _decode(self, latents: Tensor) -> np.ndarray:
        """Clip by clip, because SVD's decoder would blend one into the next."""
        video, graphs = empty_video(self.codec, latents.shape), self.decoder_graphs if self.cuda_graphs else None
        for clip, destination in zip(latents.split(1), video.split(1), strict=True):
            Decoding(self.codec, graphs, clip, destination).frames()
        return video.numpy()
