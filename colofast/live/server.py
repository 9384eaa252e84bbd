"""The web server, on aiohttp: three files, one WebSocket, and the rules that keep other sites out."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import Any

from aiohttp import WSCloseCode, web
from aiohttp.typedefs import Handler

from colofast.live.address import Address
from colofast.live.broadcast import Broadcast
from colofast.live.viewer import Viewer

MAX_VIEWERS = 32
MAX_MESSAGE_BYTES = 2**14
_PAGE = {
    "/": ("index.html", "text/html"),
    "/live.css": ("live.css", "text/css"),
    "/live.js": ("live.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_GOODBYE_SECONDS = 0.5  # a frozen tab answers none


@asynccontextmanager
async def serving(address: Address, broadcast: Broadcast, model: Mapping[str, Any]) -> AsyncIterator[None]:
    """Serves the page, and plays `broadcast` to its viewers. `model` is what they are told of the model."""
    sockets: set[web.WebSocketResponse] = set()

    @web.middleware
    async def refuse_other_sites(request: web.Request, handler: Handler) -> web.StreamResponse:
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        if not address.answers_to(host):
            raise web.HTTPForbidden(text="This server answers only to localhost and 127.0.0.1.")
        # Browsers let any page open a WebSocket to any server, and leave this check to the server.
        if origin not in (None, f"http://{host}", f"https://{host}"):
            raise web.HTTPForbidden(text="Other sites may not use this server.")
        if request.path in ("/", "/stream") and not address.admits(request.query.get("token", "")):
            raise web.HTTPForbidden(text="Open the whole address that colofast live printed, with its token.")
        return await handler(request)

    async def page(request: web.Request) -> web.Response:
        name, content_type = _PAGE[request.path]
        body = files("colofast.live").joinpath("page", name).read_bytes()
        return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)

    async def stream(request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(heartbeat=30, compress=False, max_msg_size=MAX_MESSAGE_BYTES)
        await socket.prepare(request)
        if len(sockets) >= MAX_VIEWERS:
            reason = f"{MAX_VIEWERS} tabs are watching already; close one."
            await socket.close(code=WSCloseCode.TRY_AGAIN_LATER, message=reason.encode())
            return socket
        sockets.add(socket)
        try:
            await Viewer(socket, broadcast, model).talk()
        finally:
            sockets.remove(socket)
        return socket

    async def say_goodbye(_: web.Application) -> None:
        goodbyes = [socket.close(code=WSCloseCode.GOING_AWAY, message=b"The server has stopped.") for socket in sockets]
        await asyncio.gather(*(asyncio.wait_for(each, _GOODBYE_SECONDS) for each in goodbyes), return_exceptions=True)

    app = web.Application(middlewares=[refuse_other_sites])
    app.add_routes([web.get("/stream", stream), *(web.get(path, page) for path in _PAGE)])
    app.on_shutdown.append(say_goodbye)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_GOODBYE_SECONDS)
    await runner.setup()
    player = asyncio.create_task(broadcast.play())
    try:
        await web.SockSite(runner, address.listener).start()
        yield
    finally:
        player.cancel()
        await runner.cleanup()
