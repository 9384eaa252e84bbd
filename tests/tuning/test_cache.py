import json
import multiprocessing
import warnings

import pytest
import torch

from colofast.kernels import launch, tables
from colofast.kernels.tables import route, tuned
from colofast.tuning import saving
from colofast.tuning.saving import Cache

CPU = torch.device("cpu")
DEFAULT = {"BLOCK": 16, "num_warps": 4}


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """The table of a pretended sm_90, in a pretended checkout."""
    folder = tmp_path / "kernels" / "configs"
    folder.mkdir(parents=True)
    monkeypatch.setattr(tables, "CONFIG_FOLDER", folder)
    monkeypatch.setattr(launch, "_query", lambda _: launch.Gpu("sm_90", 132))
    (folder / "sm_90.json").write_text(json.dumps({"kernel": {"a": {"BLOCK": 32}, "b": {"BLOCK": 32}}}))
    return folder / "sm_90.json"


def blocks():
    return [tuned("kernel", key, DEFAULT, CPU)["BLOCK"] for key in "abc"]


def test_the_cache_overrides_the_shipped_table_key_by_key(shipped, restart):
    Cache(CPU).keep("kernel", "a", {"BLOCK": 64})
    restart()
    assert blocks() == [64, 32, 16]
    assert tuned("kernel", "a", DEFAULT, CPU)["num_warps"] == 4


def test_a_look_up_writes_nothing(tmp_path):
    assert route("way", "key", True, CPU)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("other", ["card", "torch", "triton", "colofast"])
def test_results_are_not_used_on_another_card_or_version(other, monkeypatch, restart):
    Cache(CPU).keep("kernel", "a", {"BLOCK": 64})
    restart()
    if other == "card":
        monkeypatch.setattr(torch, "get_num_threads", lambda: 77)
    elif other == "torch":
        monkeypatch.setattr(torch, "__version__", "9.9")
    else:
        monkeypatch.setattr(tables, "_version", lambda name, real=tables._version: "9" if name == other else real(name))
    assert blocks() == [16, 16, 16]


def test_a_file_of_version_1_is_read():
    path = tables.cache_path(CPU)
    path.parent.mkdir(parents=True)
    path.write_text(
        '{"format": "colofast-tuning", "format_version": 1, "checksum": 1971380845,'
        ' "entries": {"kernel": {"a": {"BLOCK": 64}}}}'
    )
    assert blocks() == [64, 16, 16]


DAMAGE = {
    "cut short": lambda text: text[:40],
    "not text": lambda text: b"\xff\xfe\x00\xd8",
    "a list": lambda text: b"[]",
    "another number": lambda text: text.replace(b'"BLOCK": 64', b'"BLOCK": 63'),
    "a later format": lambda text: text.replace(b'"format_version": 1', b'"format_version": 2'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_gives_one_line_and_is_replaced_by_tuning(damage, shipped, restart):
    cache = Cache(CPU)
    cache.keep("kernel", "a", {"BLOCK": 64})
    cache.path.write_bytes(DAMAGE[damage](cache.path.read_bytes()))
    restart()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert blocks() == [32, 32, 16]
        Cache(CPU).keep("kernel", "c", {"BLOCK": 8})
        restart()
        assert blocks() == [32, 32, 8]
    (line,) = (str(warning.message) for warning in caught)
    assert "colofast tune" in line and "\n" not in line


def test_an_unwritable_cache_gives_one_line_and_serves_this_process(tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder would be")
    with pytest.warns(UserWarning, match="not saved.*XDG_CACHE_HOME") as caught:
        cache = Cache(CPU)
        cache.keep("kernel", "a", {"BLOCK": 64})
        cache.keep("kernel", "b", {"BLOCK": 8})
    assert len(caught) == 1
    assert blocks() == [64, 8, 16]


def test_the_null_gpu_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("COLOFAST_NULL_GPU", "1")
    Cache(CPU).keep("kernel", "a", {"BLOCK": 64})
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_processes_lose_none_of_each_others_results():
    context = multiprocessing.get_context("fork")
    together = context.Barrier(2)

    def keep_many(name):
        cache = Cache(CPU)
        together.wait(60)
        for number in range(25):
            cache.keep(name, str(number), {"BLOCK": number})

    processes = [context.Process(target=keep_many, args=(name,)) for name in "ab"]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    entries = {str(number): {"BLOCK": number} for number in range(25)}
    assert tables.read_cache(tables.cache_path(CPU)) == {"a": entries, "b": entries}


def test_shipping_adds_the_cache_to_the_table(shipped, monkeypatch):
    cache, gpu = Cache(CPU), torch.device("cuda")
    cache.keep("kernel", "a", {"BLOCK": 64})
    cache.keep(saving.FAULTED, "kernel a: BLOCK=8", {})
    monkeypatch.setattr(tables, "cache_path", lambda _: cache.path)
    with pytest.raises(ValueError, match="needs a checkout"):
        saving.ship(gpu)
    (shipped.parents[2] / "pyproject.toml").touch()
    saving.ship(gpu)
    assert json.loads(shipped.read_text()) == {"kernel": {"a": {"BLOCK": 64}, "b": {"BLOCK": 32}}}


def test_look_ups_are_constants_to_the_compiler():
    cache = Cache(CPU)
    cache.keep("kernel", "a", {"BLOCK": 64})
    cache.keep("way", "a", {"taken": 0})

    @torch.compile(backend="eager", fullgraph=True)
    def scaled(x):
        first, second = (tuned("kernel", key, DEFAULT, x.device)["BLOCK"] for key in "ab")
        return x * first + second + route("way", "a", True, x.device) + 2 * route("way", "b", True, x.device)

    assert scaled(torch.ones(())) == 64 + 16 + 2
