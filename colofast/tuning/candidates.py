"""What is tried for each look-up of a table."""

import itertools
import re
from collections.abc import Iterable

from colofast.kernels.launch import Config
from colofast.kernels.tables import Lookup

OFF, ON = {"taken": 0}, {"taken": 1}
UNFUSED, CUBLAS_DECODING = {"fused": 0}, {"route": 2}


def grid(**values: Iterable[int]) -> list[Config]:
    """Every combination: grid(a=[1, 2], b=[3]) is [{"a": 1, "b": 3}, {"a": 2, "b": 3}]."""
    return [dict(zip(values, combination, strict=True)) for combination in itertools.product(*values.values())]


def _for_each(names: str, configs: list[Config]) -> dict[str, list[Config]]:
    return dict.fromkeys(names.split(), configs)


_ATTENTION = [
    *grid(BLOCK=[64], STEP=[32, 64], num_warps=[4], num_stages=[1, 2, 3]),
    *grid(BLOCK=[128], STEP=[32, 64], num_warps=[4, 8], num_stages=[2, 3]),
    *grid(BLOCK=[128], STEP=[128], num_warps=[8], num_stages=[1, 2]),
]
_GROUP_NORM = [  # programs_per_sm changes only the grid, so it costs no compilation
    {"tile": tile, "num_warps": warps, "STAGES": stages, "programs_per_sm": programs}
    for tile, warps, stages in [(2048, 4, 1), (2048, 4, 3), (1024, 4, 4), (4096, 8, 3), (4096, 4, 1), (4096, 4, 3)]
    for programs in (8, 16, 48)
]
_SAT = [*grid(tile=[2048], num_warps=[1, 2, 4]), {"tile": 1024, "num_warps": 1}, {"tile": 8192, "num_warps": 4}]
TILES: dict[str, list[Config]] = {
    **_for_each("value_embed_attention_fwd value_embed_attention_bwd_q value_embed_attention_bwd_kv", _ATTENTION),
    "modulated_norm_fwd": grid(num_warps=[1, 2, 4, 8]),
    "modulated_norm_bwd": grid(num_warps=[2, 4, 8], STAGES=[1, 3], programs_per_sm=[2, 4, 8]),
    "gelu_bwd": grid(BLOCK_R=[4, 8], BLOCK_C=[256, 512], STEPS=[4, 16], num_warps=[4, 8]),
    "to_fp8_fwd": grid(num_warps=[4, 8, 16]),
    **_for_each("group_norm_silu_moments group_norm_silu_fwd", _GROUP_NORM),
    **_for_each("group_norm_silu_bwd_sums group_norm_silu_bwd", _GROUP_NORM[:12]),
    **_for_each("add_layer_norm_fwd add_layer_norm_bwd", grid(BLOCK_R=[1, 4], num_warps=[2, 4, 8])),
    "geglu_linear": [UNFUSED, *grid(fused=[1], BLOCK_M=[128], BLOCK_N=[64, 128], num_warps=[4, 8], num_stages=[3, 4])],
    **_for_each("geglu_fwd blend_fwd", grid(tile=[1024, 4096], STEPS=[1, 2])),
    **_for_each("geglu_bwd blend_bwd", grid(tile=[1024, 2048], STEPS=[2, 8], num_warps=[4, 8])),
    **_for_each("pda_fwd pda_bwd", grid(BLOCK=[1024, 2048], num_warps=[4], programs_per_sm=[2, 4, 8, 16])),
    **_for_each(
        "kan_expand kan_contract",
        [*grid(BLOCK_M=[8, 16], BLOCK_I=[128], num_warps=[4]), {"BLOCK_M": 16, "BLOCK_I": 128, "num_warps": 8}],
    ),
    **_for_each("sat_scores sat_paper", _SAT),
    "sat_released": grid(tile=[2048], num_warps=[1, 2, 4], STAGES=[1, 3], clips=[4, 16]),
    "rms_norm_fwd": grid(num_warps=[2, 4, 8]),
    "rms_norm_bwd": grid(num_warps=[4, 8], STAGES=[1, 3], programs_per_sm=[4, 8]),
    "rope": grid(num_warps=[1, 2, 4]),
    **_for_each("swiglu_fwd swiglu_bwd", grid(BLOCK=[1024, 2048], num_warps=[4, 8])),
    **_for_each("cross_entropy sample_tokens", grid(num_warps=[8, 16, 32])),
}

# These fit sm_90 without spilling, under autocast too.
_KAN_FIELDS = "BLOCK_M", "BLOCK_I", "BLOCK_O", "num_warps", "num_stages", "maxnreg"
_KAN_TILES: dict[str, list[tuple[int, ...]]] = {
    "kan_forward": [
        *[(64, 32, 64, 4, 3, 128), (64, 64, 64, 4, 3, 255), (128, 32, 64, 8, 3, 128), (128, 64, 64, 8, 3, 255)],
        *[(64, 32, 128, 4, 4, 255), (128, 32, 128, 8, 4, 255)],
    ],
    "kan_dx": [
        *[(64, 32, 64, 4, 3, 128), (64, 64, 64, 4, 3, 255), (128, 32, 64, 8, 3, 128), (64, 64, 64, 4, 4, 255)],
        *[(128, 64, 64, 8, 4, 255), (64, 64, 128, 4, 3, 255), (128, 64, 128, 8, 3, 255)],
    ],
    "kan_dw": [
        *[(32, 64, 64, 4, 3), (64, 64, 64, 4, 3), (64, 64, 128, 4, 3), (64, 64, 128, 8, 3), (64, 128, 128, 8, 3)],
        *[(32, 64, 256, 8, 3), (32, 128, 256, 8, 3)],
    ],
}
_DECODE_PRODUCTS = {f"decode_{product}" for product in ("qkv", "wo", "swiglu", "w2", "logits")}


def is_route(lookup: Lookup) -> bool:
    """Whether it chooses which kernels run, and not how one of them is tiled."""
    return lookup.default.keys() in (ON.keys(), CUBLAS_DECODING.keys())


def is_library_call(name: str, config: Config) -> bool:
    """Whether it leaves the work to PyTorch's operators: SDPA, cuBLAS, cuDNN or oneDNN."""
    return name != "dependent_launch" and any(way.items() <= config.items() for way in (OFF, UNFUSED, CUBLAS_DECODING))


def spelled(config: Config) -> str:
    if config in (OFF, ON):
        return "on" if config == ON else "off"
    return " ".join(f"{name}={value}" for name, value in config.items()) or "the default"


def candidates(lookup: Lookup) -> list[Config]:
    name, sizes = lookup.name, {name: int(size) for name, size in re.findall(r"(\w+)<?=(\d+)", lookup.key)}
    if name == "decode_route":
        return grid(route=[0, 1, 2] if sizes["rows"] <= 8 else [1, 2])
    if is_route(lookup):
        return [OFF, ON]
    if name in _DECODE_PRODUCTS:
        return grid(BLOCK_N=[2, 4, 8, 16]) if "matvec" in lookup.key else grid(BLOCK_R=[32, 64], BLOCK_N=[16, 32, 64])
    if name == "decode_attention":
        return _decode_attention(sizes["rows"])
    if name.startswith("timestream_attention_"):
        return _timestream(sizes["frames"])
    if name in _KAN_TILES:
        return _kan(name, sizes.get("outputs", 1024))
    return TILES.get(name, [])


def _decode_attention(rows: int) -> list[Config]:
    if rows > 2:
        return grid(BLOCK_T=[16, 32, 64], num_warps=[2, 4], maxnreg=[128])
    return grid(SPLITS=[8 // rows, 11 // rows, 16 // rows], BLOCK_T=[64, 128], num_warps=[4, 8])


def _timestream(frames: int) -> list[Config]:
    tiles = [(rows, rows // per_warp) for rows in (16, 32, 64) if rows >= frames for per_warp in (32, 16, 8)]
    return [{"HEADS": rows // frames, "num_warps": warps} for rows, warps in tiles if warps]


def _kan(name: str, outputs: int) -> list[Config]:
    fitting = [tile for tile in _KAN_TILES[name] if max(tile[1:3]) <= outputs]
    if outputs > 384:  # only the largest tiles have a chance against cuBLAS
        fitting = fitting[-3:]
    extras = grid(programs_per_sm=[2, 6]) if name == "kan_dw" else [{}]
    tiles = [dict(zip(_KAN_FIELDS, tile, strict=False)) for tile in fitting]
    return [UNFUSED, *({"fused": 1, **tile, **extra} for tile in tiles for extra in extras)]
