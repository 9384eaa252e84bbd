"""EndoGen: the transformer, with generation and the import of released files."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from colofast.models.endogen import decoding
from colofast.models.endogen.transformer import INITIAL_STD, Transformer
from colofast.ops.sample_tokens import TokenSampling
from colofast.sampling import Generators
from colofast.specs.endogen import HEAD_DIM, EndoGenConfig

CLASS_TABLE = "cls_embedding.embedding_table.weight"


class EndoGen(Transformer):
    """A class-conditional GPT over a clip's tokens.

    `model(tokens, labels)` takes (B, L) tokens and gives fp32 (B, L + 1, vocab) logits, of which row n predicts token
    n. Labels are (B,) or (B, attributes) indices. The index after an attribute's last value means no label, and so
    does None for all attributes. Tokens and labels are checked first, which on a GPU waits for their values.

    Example:
        >>> config = EndoGenConfig.preset("tiny", grid_size=4, attributes={"finding": ("normal", "polyp")})
        >>> EndoGen(config).eval().generate(torch.tensor([1])).shape
        torch.Size([1, 16])
    """

    def generate(
        self,
        labels: Tensor,
        guidance_scale: float = 1.0,
        top_k: int = 2000,
        top_p: float = 1.0,
        temperature: float = 1.0,
        generator: Generators = None,
        progress: decoding.Progress | None = None,
    ) -> Tensor:
        """Draws each clip's tokens, one at a time. The defaults and the filters are those of the released code.

        It runs in the weights' dtype, and ignores autocast, dropout and SAT. Logits that overflow raise a ValueError.
        Hooks and adapters on projections and norms act as in `forward`, and turn the CUDA graph off. Hooks on a whole
        block or attention module are not called, because a step never sees a whole sequence.

        Args:
            labels: Class indices, (B,) or (B, attributes).
            guidance_scale: The logits are `null + scale * (conditional - null)`. Any value but 1 doubles the rows and
                the cache.
            top_k: Keeps this many likeliest tokens, and any that tie with the last. 0 keeps all.
            top_p: Of those, keeps the likeliest up to this probability, with the token that crosses it. Among ties,
                lower indices come first.
            temperature: 0 takes the likeliest token.
            generator: One, or one for each clip, on any device. A clip with its own generator gets the same random
                numbers in any batch. Its logits may still round differently at another batch size, which seldom
                changes a token in fp32 and often does in bf16.
            progress: Called with the number of tokens done, every 16 tokens or fewer. It may raise to stop the call.

        Returns:
            The tokens, (B, grid_size²).
        """
        sampling = TokenSampling(guidance_scale, top_k, top_p, temperature)
        if not isinstance(labels, Tensor) or labels.ndim == 0:
            raise ValueError(f"labels must be a tensor of indices, (batch,) or (batch, attributes), not {labels!r}")
        return decoding.generate(self, self.checked_labels(labels, len(labels)), sampling, generator, progress)

    def release_cache(self) -> None:
        """Free the KV cache and the CUDA graph that `generate` keeps on a GPU for its next call."""
        decoding.release(self)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        # A model that is moved or cast has no more use for its cache, and `.cpu()` should free the GPU.
        before = self.rope_bits.device, self.norm.weight.dtype
        super()._apply(fn, recurse)
        if before != (self.rope_bits.device, self.norm.weight.dtype):
            self.release_cache()
        return self

    def resized(self, config: EndoGenConfig) -> Self:
        """A model that shares these weights, for a configuration from `config.sized`."""
        model = copy.copy(self)
        model.config, model._buffers = config, {}
        model._make_rope()
        return model

    def adapted(self, config: EndoGenConfig, keep_classes: bool = True) -> Self:
        """A new fp32 model on the CPU with these weights, to fine-tune at another size or on other labels.

        Rows of the class table follow their names. A new class, or without `keep_classes` every one, starts at random.
        """
        weights = self.state_dict()
        known = dict(zip(self.config.class_names, weights[CLASS_TABLE], strict=True)) if keep_classes else {}
        fresh = zip(config.class_names, INITIAL_STD * torch.randn(sum(config.class_rows), config.width), strict=True)
        weights[CLASS_TABLE] = torch.stack([known.get(name, row).to(row) for name, row in fresh])
        return self.from_weights(config, {name: value.cpu() for name, value in weights.items()})

    @classmethod
    def from_weights(cls, config: EndoGenConfig, weights: Mapping[str, Tensor]) -> Self:
        model = super().from_weights(config, weights)
        model._make_rope()
        return model

    @classmethod
    def from_checkpoint(cls, path: str | Path, grid_size: int = 32, **fields: Any) -> Self:
        """Imports an EndoGen or LlamaGen file in fp32.

        Args:
            path: The checkpoint. One that would run code when opened is refused.
            grid_size: The tokens along one side of the mosaic, which the file does not store.
            **fields: Other fields of `EndoGenConfig` that it does not store, such as `frames`.
        """
        return cls.from_file(path, grid_size=grid_size, **fields)

    @classmethod
    def from_released(cls, weights: Mapping[str, Tensor], **fields: Any) -> Self:
        """The model of a released state dict, whose sizes are read from its shapes. Classes are named by number."""
        weights = {name: value for name, value in weights.items() if name != "freqs_cis"}
        for name in "tok_embeddings.weight", CLASS_TABLE:
            if name not in weights or weights[name].ndim != 2:
                raise ValueError(f"it is not a class-conditional EndoGen or LlamaGen checkpoint: it has no {name}")
        (vocab_size, width), classes = weights["tok_embeddings.weight"].shape, len(weights[CLASS_TABLE]) - 1
        found: dict[str, Any] = {
            "depth": sum(name.endswith(".attention.wqkv.weight") for name in weights),
            "width": width,
            "heads": max(width // HEAD_DIM, 1),
            "vocab_size": vocab_size,
            "attributes": {"label": [str(index) for index in range(classes)]} if classes else {},
        }
        return cls.from_weights(EndoGenConfig(**found | fields), weights)
