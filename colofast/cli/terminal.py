"""Messages for the person at the terminal."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


def printable(text: str) -> str:
    """One line, with control characters spelled out: file names and labels must not drive the terminal."""
    line = " ".join(part.strip() for part in text.splitlines())
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def messages_on_stderr() -> Iterator[None]:
    """Shows the library's log messages and warnings, one line each."""
    logger, handler = logging.getLogger("colofast"), _Handler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="huggingface_hub|diffusers")  # about calls that users did not make
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
