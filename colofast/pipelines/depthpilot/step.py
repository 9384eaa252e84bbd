"""One whole sampling step of DepthPilot as a module, so that one CUDA graph holds it and every step replays that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from colofast.models import DepthPilot
from colofast.patching.clip_cache import ClipCache
from colofast.sampling import GraphCache
from colofast.sampling.euler import euler_step, input_scale, predicted_clean, timestep_of


class GuidedEulerStep(nn.Module):
    """The model, per-frame guidance and Euler's update. All that varies comes in tensors, so none of it freezes."""

    def __init__(self, model: DepthPilot) -> None:
        super().__init__()
        self.model = model
        self.graphs = GraphCache()
        self._cache: ClipCache | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,)  # a copy starts with no graph and no cache

    def bind(self, model: DepthPilot, embedding: Tensor, in_graph: bool) -> Callable[..., tuple[Tensor, Tensor]]:
        """This step for clips with that image embedding, whose cross-attentions are then worked out only once."""
        self.model = model
        step = self.graphs.bind(self) if in_graph else self
        # The graphs read the cache's tensors by address, so the two live and go together.
        if in_graph and len(self.graphs) and self._cache and self._cache.context.shape == embedding.shape:
            self._cache.refresh(embedding)
        else:
            self.graphs.clear()
            self._cache = ClipCache(embedding)
        return step

    def forward(
        self,
        latents: Tensor,
        sigmas: Tensor,
        guidance: Tensor,
        time_ids: Tensor,
        reference: Tensor,
        depth_features: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The next latents, and the predicted clean ones. `sigmas` are this step's and the next's.

        `guidance` is (F,). The conditions have a row for each clip, and under guidance as many more for the null pass.
        """
        sigma, next_sigma = sigmas.unbind()
        scaled, is_guided = latents * input_scale(sigma), len(time_ids) > len(latents)
        prediction = self.model(
            torch.cat([scaled, scaled]) if is_guided else scaled,
            timestep_of(sigma).expand(len(time_ids)),
            self._cache,
            time_ids,
            reference=reference,
            depth_features=depth_features,
        ).float()
        if is_guided:
            conditional, null = prediction.chunk(2)
            prediction = torch.lerp(null, conditional, guidance[:, None, None, None])
        return euler_step(latents, prediction, sigma, next_sigma).contiguous(), predicted_clean(
            latents, prediction, sigma
        )
