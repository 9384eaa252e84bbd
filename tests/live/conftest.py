import threading
from contextlib import ExitStack

import pytest

from colofast.live.address import Address
from colofast.live.settings import Settings
from colofast.models.codec import PixelCodec
from colofast.pipelines import ColoDiffPipeline
from tests.models.subjects import random_model

MARKUP = '<img src=x onerror="document.title=1">'
ATTRIBUTES = {"finding": ("normal", "polyp", MARKUP), "<b>light</b>": ("wli", "nbi")}


@pytest.fixture
def pipe():
    """Windows of four 8x8 frames, two of them new."""
    model = random_model(channels=3, frames=4, latent_size=(8, 8), prediction="v", attributes=ATTRIBUTES)
    return ColoDiffPipeline(model, PixelCodec())


@pytest.fixture
def serve(pipe):
    """Starts a view of `pipe` on a free loopback port, and returns its address. It is stopped after the test."""
    pytest.importorskip("aiohttp")
    from colofast.live.view import LiveView

    with ExitStack() as stack:

        def start(token=None, size=None, **settings):
            address = Address(stack.enter_context(Address.open(port=0).listener), token)
            settings = Settings(**{"steps": 2, "fps": 60} | settings)
            view = stack.enter_context(LiveView(pipe, address, settings, name=MARKUP, height=size, width=size))
            thread = threading.Thread(target=view.run)
            thread.start()
            stack.callback(thread.join)
            stack.callback(view.stop)
            return address

        yield start
