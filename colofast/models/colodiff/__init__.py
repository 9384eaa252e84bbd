"""ColoDiff, which is Latte and Endora with a content embedding."""

from colofast.models.colodiff.model import ColoDiff, Prepared

__all__ = ["ColoDiff", "Prepared"]
