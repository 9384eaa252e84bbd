"""Latte and Endora, as their authors released them and as diffusers has them."""
