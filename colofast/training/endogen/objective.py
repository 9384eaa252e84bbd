"""EndoGen's training examples and its loss: the cross-entropy of each next token."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from colofast import ops
from colofast.models import EndoGen, EndoGenConfig, VQTokenizer
from colofast.models.sgp import encode_clips
from colofast.training.examples.batches import Batch, Example
from colofast.training.examples.clips import EncodedClips
from colofast.training.examples.windows import Windows, drop_labels, training_indices


def encode_window(config: EndoGenConfig, tokenizer: VQTokenizer, frames: np.ndarray) -> np.ndarray:
    """uint8 (F, H, W, 3) -> int32 (F, tokens / F): the window's tokens in order, cut into the cache's row a frame.

    The frames after a clip's last whole window get rows of zeros, which are never read.
    """
    if len(frames) < config.frames:
        return np.zeros((len(frames), config.tokens // config.frames), np.int32)
    return encode_clips(torch.from_numpy(frames)[None], config, tokenizer).view(len(frames), -1).int().cpu().numpy()


class EndoGenExamples(Windows):
    """A mosaic is tokenised whole, so a clip's windows follow one another from its first frame."""

    def __init__(self, clips: EncodedClips, config: EndoGenConfig) -> None:
        super().__init__(clips, config.frames)
        self.config = config

    def draw(self, position: int, rng: np.random.Generator) -> Example:
        clip, tokens = self.window(position)
        labels = training_indices(clip.labels, self.config.attributes)
        return {
            "tokens": tokens.reshape(-1).astype(np.int64),
            "labels": drop_labels(labels, self.config.null_labels, self.config.label_dropout, rng),
        }


class NextTokenLoss(nn.Module):
    """A module, because several processes share gradients only through a `forward`."""

    def __init__(self, model: EndoGen) -> None:
        super().__init__()
        self.endogen = model

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """The mean loss for (B, L) tokens and (B, attributes) labels."""
        hidden = self.endogen.hidden_states(tokens[:, :-1], labels)
        return ops.linear_cross_entropy(hidden, self.endogen.output.weight, tokens)


def next_token_loss(forward: Callable[..., Tensor], batch: Batch) -> Tensor:
    """`forward` is a `NextTokenLoss`."""
    return forward(batch["tokens"], batch["labels"])
