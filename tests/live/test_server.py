"""The server, as a tab sees it."""

import asyncio
import gc
import io
import json
from contextlib import asynccontextmanager

import numpy as np
import pytest
from PIL import Image

aiohttp = pytest.importorskip("aiohttp")

from colofast.live import server  # noqa: E402
from colofast.live.playback import Window  # noqa: E402
from colofast.live.viewer import MAX_UNRECEIVED, Viewer  # noqa: E402
from tests.live.test_windows import stream_frames  # noqa: E402


def run(conversation):
    return asyncio.run(asyncio.wait_for(conversation, 60))  # a limit only so that a fault cannot hang the suite


class Tab:
    def __init__(self, socket):
        self.socket, self.changes = socket, 0

    async def until(self, condition):
        """The first state or frame that meets `condition`."""
        while True:
            data = (await self.socket.receive()).data
            await self.socket.send_str("received")
            if isinstance(data, str):
                message = json.loads(data)
            else:
                facts, image = data.split(b"\n", 1)
                message = json.loads(facts) | {"image": Image.open(io.BytesIO(image))}
            if condition(message):
                return message

    async def frame(self, number=0, revision=0):
        return await self.until(lambda m: "image" in m and m["number"] >= number and m["revision"] >= revision)

    async def change(self, change):
        self.changes += 1
        await self.socket.send_json({"number": self.changes, "change": change})
        return await self.until(lambda message: message.get("answered") == self.changes)


@asynccontextmanager
async def open_tab(address, **options):
    url = address.url.replace("/?", "/stream?") if address.token else f"{address.url}stream"
    async with aiohttp.ClientSession() as session, session.ws_connect(url, **options) as socket:
        yield Tab(socket)


async def get(url, **headers):
    async with aiohttp.ClientSession() as session, session.get(url, headers=headers) as response:
        return response.status, response.headers


def test_a_tab_is_sent_the_streams_own_frames(pipe, serve):
    async def watch(address):
        async with open_tab(address) as tab:
            return [await tab.frame() for _ in range(8)]

    frames = run(watch(serve(seed=5, guidance=2, label={"finding": "polyp"})))
    expected = stream_frames(pipe, frames[-1]["number"], seed=5, label="polyp", guidance_scale=2)
    assert len({frame["number"] for frame in frames}) == 8
    for frame in frames:
        np.testing.assert_array_equal(frame["image"], expected[frame["number"] - 1])
        assert frame["rate"] > 0 and frame["latency"] > 0


@pytest.mark.filterwarnings("ignore:this model was trained on")
def test_large_frames_are_sent_as_jpeg(serve, monkeypatch):
    async def watch(address):
        async with open_tab(address) as tab:
            return (await tab.frame())["image"]

    monkeypatch.setattr("colofast.live.broadcast._LOSSLESS_PIXELS", 8 * 8)
    image = run(watch(serve(size=16)))
    assert (image.format, image.size) == ("JPEG", (16, 16))


def test_frozen_and_closed_tabs_neither_stall_generation_nor_hold_frames(serve):
    def alive(kind):
        gc.collect()
        return sum(type(thing) is kind for thing in gc.get_objects())

    async def watch(address):
        async with open_tab(address) as frozen, open_tab(address) as watching:
            async with open_tab(address) as closed:
                await closed.frame()
            start = (await watching.frame())["number"]
            newest = (await watching.frame(start + 100))["number"]
            assert alive(Viewer) == 2 and alive(Window) < 10
            for _ in range(MAX_UNRECEIVED):
                await frozen.until(bool)
            assert (await frozen.frame())["number"] >= newest  # all between were never sent

    run(watch(serve(fps=120, steps=1)))


def test_generation_goes_on_with_no_tab_open(pipe, serve):
    async def wait_for_passes():
        while len(passes) < 20:
            await asyncio.sleep(0.01)

    passes = []
    pipe.codec.register_forward_hook(lambda *_: passes.append(1))
    serve(fps=120, steps=1)
    run(wait_for_passes())


def test_a_bad_change_is_refused_whole_and_the_stream_goes_on(serve):
    bad = [
        ({"steps": 101, "seed": 3}, "steps must be a whole number from 1 to 100, not 101"),
        ({"steps": 2.5}, "whole number"),
        ({"guidance": float("nan")}, "guidance must be"),
        ({"label": {"finding": "ulcer"}}, "unknown finding 'ulcer'"),
        ({"label": {"organ": "colon"}}, "unknown attribute 'organ'"),
        ({"label": {"finding": ["polyp"]}}, "a label gives"),
        ({"width": 100000}, "a change may give"),
        ([], "a change may give"),
    ]

    async def misuse(address):
        async with open_tab(address) as tab, open_tab(address) as other:
            for change, reason in bad:
                answer = await tab.change(change)
                assert reason in answer["refusal"] and answer["revision"] == 0
            for text in "{", "[" * 5000, '{"change": {}}':
                await tab.socket.send_str(text)
                await tab.until(lambda message: "cannot read" in (message.get("refusal") or ""))
                assert (await tab.change({"steps": 3}))["refusal"] is None
            await tab.frame(revision=3)
            seen = await other.until(lambda message: message.get("settings", {}).get("steps") == 3)
            assert seen["settings"]["seed"] == 0 and seen["refusal"] is None

    run(misuse(serve()))


def test_other_sites_can_neither_read_nor_drive_it(serve):
    async def visit(address):
        own, port = address.url.rstrip("/"), address.listener.getsockname()[1]
        rebound = {"Host": f"other.test:{port}", "Origin": f"http://other.test:{port}"}
        origins = ["http://other.test", "null", f"http://127.0.0.1:{port + 1}", f"{own}.other.test"]
        hosts = [f"localhost.other.test:{port}", f"127.0.0.1.other.test:{port}"]
        for headers in [rebound, *({"Origin": origin} for origin in origins), *({"Host": host} for host in hosts)]:
            assert (await get(address.url, **headers))[0] == 403
            with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                async with open_tab(address, headers=headers):
                    pass
        for host in f"127.0.0.1:{port}", "localhost:9000", "[::1]:9000":  # a tunnel may change the port
            async with open_tab(address, headers={"Host": host, "Origin": f"http://{host}"}) as tab:
                await tab.frame()
        assert "frame-ancestors 'none'" in (await get(address.url))[1]["Content-Security-Policy"]

    run(visit(serve()))


def test_a_token_guards_the_page_and_the_stream(serve):
    async def visit(address):
        bare = address.url.partition("?")[0]
        for path in "", "?token=wrong", "?token=é", "stream", "stream?token=wrong":
            assert (await get(bare + path))[0] == 403
        assert (await get(address.url, Host="gpu-server"))[0] == 200
        async with open_tab(address) as tab:
            await tab.frame()

    run(visit(serve(token="secret")))


def test_a_tab_too_many_is_told_so(serve, monkeypatch):
    async def crowd(address):
        async with open_tab(address) as first, open_tab(address) as second:
            assert "close one" in (await second.socket.receive()).extra
            await first.frame()

    monkeypatch.setattr(server, "MAX_VIEWERS", 1)
    run(crowd(serve()))
