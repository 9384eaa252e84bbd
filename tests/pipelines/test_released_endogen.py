"""The built-in names, against a server of our own that holds random weights in the released layout."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

import colofast
from colofast.cli import main
from colofast.store import load_model, sources
from tests.models.endogens import write_released_gpt, write_released_tokenizer

NAME = "endogen-surgvisdom"
FILE_NAME = "surgvisdom_model_0065324.pt"


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        if not self.path.startswith("/assets/"):  # as GitHub does
            self.send_response(302)
            self.send_header("Location", f"/assets{self.path}")
            return self.end_headers()
        self.send_response(server.status)
        self.send_header("Content-Length", len(server.body) + server.missing)
        self.end_headers()
        self.wfile.write(server.body)
        return server.answered.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.model, server.hub_requests = write_released_gpt("gpt.pt"), []
        server.requests, server.status, server.body, server.missing = [], 200, Path("gpt.pt").read_bytes(), 0
        server.answered = threading.Event()
        server.answered.set()
        write_released_tokenizer("vq.pt")
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *a: server.hub_requests.append(a) or "vq.pt")
        url = f"http://127.0.0.1:{server.server_port}/{FILE_NAME}"
        monkeypatch.setitem(sources.BUILT_IN, NAME, sources.BUILT_IN[NAME]._replace(url=url))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.answered.set()
        server.shutdown()


def cached_files():
    return [path for path in Path("cache").rglob("*") if path.is_file()]


def test_it_is_downloaded_once_and_knows_its_classes(server):
    for _ in range(2):
        pipe = colofast.load(NAME, "cpu")
    assert server.requests == [f"/{FILE_NAME}", f"/assets/{FILE_NAME}"]
    assert server.hub_requests[0] == ("FoundationVision/LlamaGen", "vq_ds16_c2i.pt")
    assert cached_files() == [Path("cache/hub/checkpoints", FILE_NAME)]
    config = pipe.model.config
    assert config.attributes == {"label": ("dissection", "knot-tying", "needle-driving")}
    assert (config.frames, config.frame_size, config.tokens) == (16, 128, 1024)
    torch.testing.assert_close(pipe.model.state_dict(), server.model.state_dict(), rtol=0, atol=0)


def flip_a_byte(body):
    return body[: len(body) // 2] + bytes([body[len(body) // 2] ^ 1]) + body[len(body) // 2 + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda body: {"status": 404}, "404"),
        (lambda body: {"body": body[:5000], "missing": 100}, "ended 100 bytes early"),
        (lambda body: {"body": body[:5000], "missing": 100, "answered": threading.Event()}, "timed out"),
        (lambda body: {"body": b"<html>Sign in to this network</html>"}, "not a zip file"),
        (lambda body: {"body": flip_a_byte(body)}, "fails its checksum"),
    ],
)
def test_a_broken_download_leaves_nothing_in_the_cache(server, monkeypatch, damage, message):
    changes = damage(server.body)
    if "answered" in changes:
        monkeypatch.setattr(sources, "_TIMEOUT_SECONDS", 0.3)
    vars(server).update(changes)
    with pytest.raises(ValueError, match=f"cannot download .*{message}.*put it at .*{FILE_NAME}"):
        colofast.load(NAME)
    assert not cached_files()


def test_a_local_copy_is_known_by_its_file_name(server):
    assert colofast.load("gpt.pt", tokenizer="vq.pt").model.config.attributes == {"label": ("0", "1", "2")}
    write_released_gpt("hyperkvasir_model_0054236.pt", classes=8)
    assert colofast.load("hyperkvasir_model_0054236.pt").model.config.attributes["label"][5] == "polyps"
    write_released_gpt("hyperkvasir_model_0054236.pt", classes=2)
    with pytest.warns(UserWarning, match="does not have the 8 published classes"):
        colofast.load("hyperkvasir_model_0054236.pt")
    assert not server.requests


def test_a_users_own_model_comes_before_a_built_in_name(server):
    Path(NAME).mkdir()  # a folder of frames, say
    assert sources.built_in(NAME)
    assert main(["convert", "gpt.pt", "--class-names", "a,b,c", "-o", NAME]) == 0
    assert colofast.load(NAME).model.config.attributes == {"label": ("a", "b", "c")}
    assert not server.requests


def test_convert_then_generate(server, capsys):
    for line in (
        "convert vq.pt --precision fp16 -o tokenizer",
        f"convert {NAME} --tokenizer tokenizer --size 16x16 --frames 4 --precision bf16 --fps 5 -o model",
        "generate -m model --label knot-tying --top-k 5 --seed 1 --clips 2 -o clips.png",
    ):
        assert main(line.split()) == 0, capsys.readouterr().err
    model, parts, fps = load_model("model")
    assert (model.config.grid_size, parts["tokenizer"], fps) == (2, str(Path("model/parts/tokenizer").resolve()), 5)
    assert b"label=knot-tying seed=1 clips=2 guidance=1 temperature=1 top_k=5 top_p=1" in Path("clips.png").read_bytes()
    assert not server.hub_requests


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert gpt.pt --vae none -o out", "--vae does not apply"),
        ("convert gpt.pt --frames 12 -o out", "try 9 or 16"),
        ("convert gpt.pt --tokenizer gpt.pt -o out", "this needs VQTokenizer"),
        ("convert vq.pt --class-names a -o out", "--class-names does not apply"),
        ("generate -m gpt.pt --sampler ddim -o out", "--sampler does not apply to EndoGen"),
        ("generate -m gpt.pt --top-p 2 -o out", "top_p must be between 0 and 1"),
        ("generate -m gpt.pt --label 3 -o out", "unknown label '3'"),
        ("generate -m vq.pt -o out", "class VQTokenizer, which generates no video"),
    ],
)
def test_mistakes_are_one_line_and_write_nothing(server, capsys, line, message):
    assert main(line.split()) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert not Path("out").exists()
