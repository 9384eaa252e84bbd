import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from colofast.cli import main
from colofast.live.address import Address
from tests.pipelines.streams import start, take

aiohttp = pytest.importorskip("aiohttp")

from tests.live.test_server import open_tab, run  # noqa: E402


@pytest.fixture
def model(pipe, tmp_path):
    pipe.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--steps 101", "steps must be a whole number from 1 to 100, not 101"),
        ("--guidance nan", "guidance must be"),
        ("--fps 0", "fps must be"),
        ("--size 100000", "from 1 to 4096"),
        ("--window-frames 100000", "frames must be from 1 to 256"),
        ("--window-frames 1", "2 or more frames"),
        ("--label ulcer", "unknown label 'ulcer'"),
        ("--port 70000", "port from 0 to 65535"),
        ("--host=", "give a host"),
    ],
)
def test_bad_options_are_refused_in_one_line(model, capsys, options, message):
    assert main(["live", "--model", model, "--port", "0", *options.split()]) == 1
    assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize(("options", "sampler"), [("", "dpm++"), ("--sampler ddim", "ddim")])
def test_it_streams_with_the_sampler_asked_for(model, pipe, monkeypatch, options, sampler):
    def one_window(view):
        frames.extend(view._source.make(view._broadcast.order).frames)

    frames = []
    monkeypatch.setattr("colofast.live.view.LiveView.run", one_window)
    assert main(["live", "-m", model, *f"--port 0 --device cpu --seed 0 --steps 3 {options}".split()]) == 0
    assert np.array_equal(frames, take(start(pipe, None, sampler=sampler), len(frames)))


def test_a_busy_port_is_named_before_the_model_is_loaded(capsys):
    with Address.open(port=0).listener as listener:
        port = listener.getsockname()[1]
        assert main(["live", "--model", "absent", "--port", str(port)]) == 1
    assert re.fullmatch(f"error: port {port} is in use; .*--port.*\n", capsys.readouterr().err)


def test_only_an_address_beyond_loopback_has_a_token(monkeypatch):
    monkeypatch.setattr("socket.create_server", lambda where, family: Mock(getsockname=lambda: where))
    assert Address.open().url == "http://127.0.0.1:8642/"
    assert Address.open("::1", 80).url == "http://[::1]:80/"
    assert re.fullmatch(r"http://.+:8642/\?token=[\w-]{22}", Address.open("0.0.0.0").url)


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_stops_it_cleanly_with_a_tab_open(model):
    async def interrupt(address):
        async with open_tab(address) as tab:
            assert (await tab.until(bool))["settings"]["label"] == {"finding": "polyp"}
            await tab.frame()
            process.send_signal(signal.SIGINT)
            while (message := await tab.socket.receive()).type != aiohttp.WSMsgType.CLOSE:
                pass
            assert message.extra == "The server has stopped."

    # A shell's background job ignores SIGINT, and its children inherit that.
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    script += "from colofast.cli import main; raise SystemExit(main())"
    command = [sys.executable, "-c", script, "live", "-m", model, "--port", "0", "--steps", "100", "--label", "polyp"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.fullmatch(r"Open (http://127\.0\.0\.1:\d+/) in a browser.*\n", process.stderr.readline())[1]
            run(interrupt(Mock(url=url, token=None)))
            assert process.communicate(timeout=60)[1].strip() == ""
            assert process.returncode == 130
        finally:
            process.kill()
