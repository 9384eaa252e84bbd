"""Where the page is served, and whom it answers."""

import errno
import ipaddress
import secrets
import socket
from dataclasses import dataclass
from typing import Self

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8642


@dataclass(frozen=True)
class Address:
    """A listening socket. Beyond loopback it has a token, without which nobody gets the stream or the controls."""

    listener: socket.socket
    token: str | None = None

    @classmethod
    def open(cls, host: str = DEFAULT_HOST, port: int = DEFAULT_PORT) -> Self:
        """Port 0 takes any free one."""
        if not host or not 0 <= port <= 65535:  # to a socket, an empty host means every interface
            raise ValueError(f"cannot listen on {host!r}, port {port}; give a host, and a port from 0 to 65535")
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                advice = "stop the program that has it, or choose another with --port (0 takes any free one)"
                raise ValueError(f"port {port} is in use; {advice}") from error
            raise ValueError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
        return cls(listener, None if _is_loopback(listener.getsockname()[0]) else secrets.token_urlsafe(16))

    @property
    def url(self) -> str:
        host, port = self.listener.getsockname()[:2]
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.gethostname()
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/" + (f"?token={self.token}" if self.token else "")

    def answers_to(self, host_header: str) -> bool:
        """Any site can point its own name at 127.0.0.1 (DNS rebinding), and a browser then lets it read this server.

        It cannot hide that name, nor learn a token. The port is left free, since a tunnel may change it.
        """
        name = host_header[1:].partition("]")[0] if host_header.startswith("[") else host_header.partition(":")[0]
        return self.token is not None or name.lower() == "localhost" or _is_loopback(name)

    def admits(self, token: str) -> bool:
        return self.token is None or secrets.compare_digest(token.encode(errors="replace"), self.token.encode())


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
