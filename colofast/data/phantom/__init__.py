"""A procedural fly-through of a colon, whose class, depth and polyps are known exactly."""

from colofast.data.phantom.render import PhantomClip, render_phantom
from colofast.data.phantom.storing import write_phantom
from colofast.data.phantom.tissue import PHANTOM_ATTRIBUTES

__all__ = ["PHANTOM_ATTRIBUTES", "PhantomClip", "render_phantom", "write_phantom"]
