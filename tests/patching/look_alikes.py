"""Small models with the attribute names, arguments and data movement of research releases, written anew."""

import torch
import torch.nn.functional as F
from torch import nn

from bench.rivals import released_latte
from bench.rivals.released_latte import Block, Parts


def _denoise_jointly(model, x, t, y, use_fp16, y_image, images):
    """The prediction for videos followed by `images` stills, and every spatial block's output."""
    batch, total = x.shape[:2]
    frames = total - images
    tokens = model.x_embedder((x.half() if use_fp16 else x).flatten(0, 1)) + model.pos_embed
    time = model.t_embedder(t, use_fp16=use_fp16)
    video_c = time + model.y_embedder(y, model.training) if model.extras == 2 else time
    frame_c = video_c[:, None].expand(-1, total, -1)
    if model.extras == 2 and model.training:
        stills = torch.cat([model.y_embedder(labels[None], True) for labels in y_image])
        frame_c = torch.cat([frame_c[:, :frames], time[:, None] + stills], 1)
    frame_c, patch_c, seen = frame_c.flatten(0, 1), video_c.repeat_interleave(tokens.shape[1], 0), []
    for pair in range(len(model.blocks) // 2):
        seen.append(model.blocks[2 * pair](tokens, frame_c))
        columns = released_latte.swap_sequence_axis(seen[-1], batch)
        moving = columns[:, :frames] if pair else columns[:, :frames] + model.temp_embed
        columns = torch.cat([model.blocks[2 * pair + 1](moving, patch_c), columns[:, frames:]], 1)
        tokens = released_latte.swap_sequence_axis(columns, batch)
    return model.unpatchify(model.final_layer(tokens, frame_c)).unflatten(0, (batch, total)), seen


class JointLatte(Parts):
    def forward(self, x, t, y=None, use_fp16=False, y_image=None, use_image_num=0):
        return _denoise_jointly(self, x, t, y, use_fp16, y_image, use_image_num)[0]


class JointEndora(Parts):
    def __init__(self, *, width, **sizes):
        super().__init__(width=width, **sizes)
        self.cov = nn.Conv2d(6, width, 2, stride=2)

    def forward(
        self,
        x,
        t,
        attentions=None,
        special_list=(),
        mode="type0",
        y=None,
        use_fp16=False,
        y_image=None,
        use_image_num=0,
    ):
        output, seen = _denoise_jointly(self, x, t, y, use_fp16, y_image, use_image_num)
        if attentions is None:
            return output, None, None
        if mode == "type_cnn":
            maps = torch.cat(attentions).unflatten(1, (-1, 16)).movedim(3, 1)
            attentions = self.cov(maps).movedim(1, 3).flatten(1, 2)
        return output, attentions, torch.cat([tokens for pair, tokens in enumerate(seen) if pair in special_list])


class TimmAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.num_heads, self.head_dim, self.scale = heads, width // heads, (width // heads) ** -0.5
        self.qkv, self.q_norm, self.k_norm = nn.Linear(width, 3 * width), nn.Identity(), nn.Identity()
        self.attn_drop, self.proj, self.proj_drop = nn.Dropout(0.0), nn.Linear(width, width), nn.Dropout(0.0)

    def forward(self, x, attn_mask=None):
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, self.head_dim)).unbind(2)
        scores = self.scale * torch.einsum("bihd,bjhd->bhij", self.q_norm(q), self.k_norm(k))
        weights = self.attn_drop((scores if attn_mask is None else scores + attn_mask).softmax(3))
        return self.proj_drop(self.proj(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2)))


class DiT(nn.Module):
    def __init__(self, width=16, heads=2, depth=2):
        super().__init__()
        self.x_embedder, self.t_embedder = released_latte.PatchEmbedder(width), released_latte.TimeEmbedder(width)
        self.blocks = nn.ModuleList(Block(width, heads, "math") for _ in range(depth))
        for block in self.blocks:
            block.attn = TimmAttention(width, heads)

    def forward(self, x, t):
        tokens, c = self.x_embedder(x), self.t_embedder(t)
        for block in self.blocks:
            tokens = block(tokens, c)
        return tokens


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.eps, self.weight = 1e-5, nn.Parameter(1 + torch.randn(width) / 4)

    def _norm(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt()

    def forward(self, x):
        return self.weight * self._norm(x.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


class Cache(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.keys, self.values = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))

    def update(self, positions, k, v):
        return self.keys.index_copy_(2, positions, k), self.values.index_copy_(2, positions, v)


def turn(x, table):
    """Rotates the channel pairs of (B, heads, L, dim)."""
    (cos, sin), a, b = table.unbind(-1), x[..., 0::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2).to(x.dtype)


class CausalAttention(nn.Module):
    def __init__(self, width, heads, kv_heads, dropout):
        super().__init__()
        self.dim, self.n_head, self.n_kv_head, self.head_dim = width, heads, kv_heads, width // heads
        self.wqkv = nn.Linear(width, (heads + 2 * kv_heads) * self.head_dim, bias=False)
        self.wo, self.resid_dropout = nn.Linear(width, width, bias=False), nn.Dropout(dropout)
        self.kv_cache, self.attn_dropout_p = None, dropout

    def forward(self, x, freqs_cis=None, input_pos=None, mask=None):
        heads = self.wqkv(x).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
        q, k, v = heads.split([self.n_head, self.n_kv_head, self.n_kv_head], 1)
        q, k = turn(q, freqs_cis), turn(k, freqs_cis)
        if self.kv_cache is not None:
            k, v = self.kv_cache.update(input_pos, k, v)
        k, v = (part.repeat_interleave(self.n_head // self.n_kv_head, 1) for part in (k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, mask, self.attn_dropout_p * self.training, mask is None)
        return self.resid_dropout(self.wo(mixed.transpose(1, 2).flatten(2)))


class SwiGLU(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.w1, self.w3 = nn.Linear(width, 24, bias=False), nn.Linear(width, 24, bias=False)
        self.w2, self.ffn_dropout = nn.Linear(24, width, bias=False), nn.Dropout(dropout)

    def forward(self, x):
        gate = F.silu(self.w1(x))
        return self.ffn_dropout(self.w2(self.w3(x) * gate))


class GPTBlock(nn.Module):
    def __init__(self, width, heads, kv_heads, dropout):
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(width), CausalAttention(width, heads, kv_heads, dropout)
        self.ffn_norm, self.feed_forward = RMSNorm(width), SwiGLU(width, dropout)
        self.drop_path = nn.Dropout1d(dropout) if dropout else nn.Identity()

    def forward(self, x, freqs_cis, start_pos, mask=None):
        x = x + self.drop_path(self.attention(self.attention_norm(x), freqs_cis, start_pos, mask))
        return x + self.drop_path(self.feed_forward(self.ffn_norm(x)))


class GPT(nn.Module):
    """Takes its tokens as one-hot or soft rows, so that a test can differentiate by them."""

    def __init__(self, width=16, heads=2, kv_heads=2, dropout=0.0, vocab=11, length=6):
        super().__init__()
        self.cls_embedding, self.tok_embeddings = nn.Embedding(3, width), nn.Linear(vocab, width)
        self.layers = nn.ModuleList(GPTBlock(width, heads, kv_heads, dropout) for _ in range(2))
        self.norm, self.output = RMSNorm(width), nn.Linear(width, vocab, bias=False)
        angles = torch.arange(length * width // heads // 2, dtype=torch.float32, device="cpu").view(length, -1)
        self.freqs_cis = torch.stack([angles.cos(), angles.sin()], -1)

    def setup_caches(self, batch):
        for attention in (layer.attention for layer in self.layers):
            attention.kv_cache = Cache(batch, attention.n_kv_head, len(self.freqs_cis), attention.head_dim)

    def forward(self, tokens, labels, input_pos=None):
        h, table, mask = self.tok_embeddings(tokens) + self.cls_embedding(labels)[:, None], self.freqs_cis, None
        if input_pos is not None:
            table, mask = table[input_pos], torch.arange(len(table)) <= input_pos[:, None]
        for layer in self.layers:
            h = layer(h, table.to(h.device), input_pos, mask)
        return self.output(self.norm(h)), None


def _norm(width):
    norm = nn.GroupNorm(2, width, eps=1e-6)
    nn.init.normal_(norm.weight, 1, 0.2)
    nn.init.normal_(norm.bias, 0, 0.2)
    return norm


def _conv(before, after):
    return nn.Conv2d(before, after, 3, padding=1)


class ResidualBlock(nn.Module):
    def __init__(self, before, after, wide_shortcut=False):
        super().__init__()
        self.in_channels, self.out_channels, self.use_conv_shortcut = before, after, wide_shortcut
        self.norm1, self.conv1 = _norm(before), _conv(before, after)
        self.norm2, self.dropout, self.conv2 = _norm(after), nn.Dropout(0.0), _conv(after, after)
        if before != after and wide_shortcut:
            self.conv_shortcut = _conv(before, after)
        elif before != after:
            self.nin_shortcut = nn.Conv2d(before, after, 1)

    def forward(self, x):
        branch = self.conv2(self.dropout(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x)))))))
        if self.in_channels == self.out_channels:
            return x + branch
        return (self.conv_shortcut if self.use_conv_shortcut else self.nin_shortcut)(x) + branch


class PixelAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = _norm(width)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(width, width, 1) for _ in range(4))

    def forward(self, x):
        normed = self.norm(x)
        q, k, v = (conv(normed).flatten(2) for conv in (self.q, self.k, self.v))
        return x + self.proj_out((v @ (k.mT @ q / q.shape[1] ** 0.5).softmax(1)).view_as(x))


class Enlarge(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.with_conv, self.conv = True, _conv(width, width)

    def forward(self, x):
        x = x.repeat_interleave(2, -1).repeat_interleave(2, -2)
        return self.conv(x) if self.with_conv else x


class Halve(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.with_conv, self.conv = True, nn.Conv2d(width, width, 3, stride=2)

    def forward(self, x):
        return self.conv(F.pad(x, (0, 1, 0, 1))) if self.with_conv else F.avg_pool2d(x, 2)


class Coder(nn.Module):
    """Two levels, with attention in the deeper one."""

    def __init__(self, channels, widths, decodes):
        super().__init__()
        self.num_resolutions, self.num_res_blocks, deep = 2, 1, max(widths)
        self.conv_in, self.conv_blocks = _conv(channels[0], widths[0]), nn.ModuleList([nn.Module(), nn.Module()])
        for level, width in zip(self.conv_blocks, widths, strict=True):
            level.res = nn.ModuleList(ResidualBlock(before, width) for before in (widths[0], width)[: 1 + decodes])
            level.attn = nn.ModuleList(PixelAttention(width) for _ in level.res if width == deep)
        name, resize = ("upsample", Enlarge) if decodes else ("downsample", Halve)
        self.conv_blocks[0].add_module(name, resize(widths[0]))
        self.mid = nn.ModuleList([ResidualBlock(deep, deep), PixelAttention(deep)])
        self.norm_out, self.conv_out = _norm(widths[1]), _conv(widths[1], channels[1])


def _layers_of(coder):
    for level in coder.conv_blocks:
        for index, block in enumerate(level.res):
            yield from (block, level.attn[index]) if level.attn else (block,)
        yield from (layer for name, layer in level.named_children() if name.endswith("sample"))


def _through(coder, layers, x):
    x = coder.conv_in(x)
    for layer in layers:
        x = layer(x)
    return coder.conv_out(F.silu(coder.norm_out(x)))


class Encoder(Coder):
    def forward(self, x):
        return _through(self, [*_layers_of(self), *self.mid], x)


class Decoder(Coder):
    def forward(self, z):
        return _through(self, [*self.mid, *_layers_of(self)], z)


class VQModel(nn.Module):
    """Without the quantiser, which is not patched and would turn a rounding error into another token."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Encoder((3, 6), (4, 8), False), Decoder((6, 3), (8, 4), True)

    def forward(self, images):
        return self.decoder(self.encoder(images))
