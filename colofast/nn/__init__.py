"""Thin modules over the ops."""

from colofast.nn.attention import TimeStreamAttention, ValueEmbedAttention
from colofast.nn.kan import KANLinear
from colofast.nn.mlp import GeluMLP
from colofast.nn.sat_mask import SATMask

__all__ = ["GeluMLP", "KANLinear", "SATMask", "TimeStreamAttention", "ValueEmbedAttention"]
