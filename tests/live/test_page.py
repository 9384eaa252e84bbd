"""The page in a real browser: Chromium or Chrome from PATH, driven by Playwright."""

import base64
import io
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

playwright = pytest.importorskip("playwright.sync_api", reason="the page's tests need Playwright")
expect = playwright.expect
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("the page's tests need Chromium or Chrome on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        yield browser.new_page(viewport={"width": 1200, "height": 800})
        browser.close()


def shown(page, revision=0):
    """The number and pixels of a frame on the canvas, once it shows that revision of the settings."""
    expect(page.locator("#video")).to_have_attribute("data-revision", str(revision))
    number, url = page.locator("#video").evaluate("canvas => [canvas.dataset.frame, canvas.toDataURL()]")
    return int(number), np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB"))


def enter(page, name, value):
    page.get_by_label(name, exact=True).fill(value)
    page.keyboard.press("Enter")


def is_from_stream(pipe, number, pixels, seed, **options):
    """Whether the pixels are among the first `number` frames of that stream."""
    with pipe.stream(generator=torch.Generator().manual_seed(seed), **options) as stream:
        return any(np.array_equal(pixels, frame) for frame in islice(stream, number))


def test_frames_arrive_and_the_controls_change_them(page, pipe, serve):
    problems, requests = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    address = serve(fps=10)
    page.goto(address.url)
    assert is_from_stream(pipe, *shown(page), seed=0, num_inference_steps=2)
    assert page.locator("#video").bounding_box()["height"] > 500
    expect(page.get_by_text("For research, not for diagnosis")).to_be_in_viewport()
    expect(page.locator("#rate")).to_have_text(re.compile(r"^\d+\.\d+$"))
    expect(page.locator("#latency")).to_have_text(re.compile(r"^[\d.]+ m?s$"))

    page.get_by_label("polyp").check()
    assert not is_from_stream(pipe, *shown(page, 1), seed=0, num_inference_steps=2)
    expect(page.locator("#response")).to_have_text(re.compile(r"^[\d.]+ m?s$"))

    page.get_by_label("Steps, by slider").press("ArrowRight")
    enter(page, "Guidance", "2.5")
    enter(page, "Seed", "7")
    assert is_from_stream(pipe, *shown(page, 4), seed=7, label="polyp", num_inference_steps=3, guidance_scale=2.5)

    enter(page, "Steps", "5000")
    expect(page.locator("#refusal")).to_have_text("steps must be a whole number from 1 to 100, not 5000")
    expect(page.get_by_label("Steps", exact=True)).to_have_value("3")
    expect(page.locator("#status")).to_have_text("Live")

    page.reload()  # the settings are the server's
    expect(page.get_by_label("polyp")).to_be_checked()
    expect(page.get_by_label("Seed")).to_have_value("7")

    markup = pipe.model.config.attributes["finding"][-1]  # it is the model's name too
    expect(page.get_by_text(markup)).to_have_count(2)
    expect(page.get_by_role("group", name="<b>light</b>")).to_be_visible()
    assert page.locator("img, b").count() == 0
    assert not problems and all(url.startswith(address.url) for url in requests)


def test_a_failure_shows_until_generation_works_again(page, pipe, serve):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    page.goto(serve(fps=10).url)
    shown(page)
    with pipe.codec.register_forward_hook(run_out_of_memory):
        expect(page.locator("#failure")).to_contain_text("out of memory; set guidance to 1")
        expect(page.locator("#rate")).to_have_text("–")
    page.get_by_role("button", name="Try again").click()
    shown(page, revision=1)
    expect(page.locator("#failure")).to_be_hidden()


def test_a_page_from_another_origin_gets_nothing(page, serve, tmp_path):
    try_everything = """async url => [
        await new Promise(done => {
            const socket = new WebSocket(url.replace("http", "ws") + "stream");
            socket.onopen = () => done(true);
            socket.onerror = () => done(false);
        }),
        await fetch(url).then(() => true, () => false),
    ]"""
    url = serve(fps=5).url
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        other.shutdown()
    assert page.evaluate(try_everything, url) == [False, False]
    page.goto(url)
    assert page.evaluate(try_everything, url) == [True, True]
