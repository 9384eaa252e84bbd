from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import colofast
from colofast.devices import check_device, default_device, half_dtype

CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"


@pytest.fixture
def card(monkeypatch):
    def install(number, built_for=CUDA_13):
        properties = SimpleNamespace(name="Card", major=number // 10, minor=number % 10)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: properties)
        monkeypatch.setattr(torch.cuda, "get_arch_list", built_for.split)

    return install


@pytest.mark.parametrize(
    ("number", "built_for"),
    [(75, CUDA_13), (89, CUDA_13), (121, CUDA_13), (120, "sm_90 compute_90"), (90, "sm_90a"), (94, "gfx90a gfx942")],
)
def test_a_card_that_torch_has_kernels_for_is_the_default(card, number, built_for):
    card(number, built_for)
    assert default_device() == torch.device("cuda")
    check_device(torch.device("cuda"))


@pytest.mark.parametrize(
    ("number", "built_for"),
    [
        (61, CUDA_13),
        (70, f"{CUDA_13} compute_120"),
        (120, "sm_70 sm_80 sm_90"),
        (103, "sm_100a"),
        (120, "compute_100f"),
    ],
)
def test_any_other_card_is_passed_over_and_refused(card, number, built_for):
    card(number, built_for)
    with pytest.warns(UserWarning, match=f"using the CPU: .* the Card is sm_{number}; install"):
        assert default_device() == torch.device("cpu")
    with pytest.raises(ValueError, match=f"cannot use cuda: .* is sm_{number}"):
        check_device(torch.device("cuda"))


@pytest.mark.parametrize(("number", "dtype"), [(75, torch.float16), (80, torch.bfloat16), (120, torch.bfloat16)])
def test_bfloat16_only_where_it_is_native(card, number, dtype):
    card(number)
    assert half_dtype(torch.device("cuda")) == dtype


def test_a_mac_trains_and_generates_on_its_cpu(monkeypatch):
    from colofast.training import processes

    on_a_mac = SimpleNamespace(device=torch.device("mps"), distributed_type=processes.DistributedType.NO)
    monkeypatch.setattr(processes, "Accelerator", lambda **settings: on_a_mac)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert processes.join_processes(None)[1] == colofast.load("demo").device == torch.device("cpu")
    assert processes.join_processes("mps")[1] == torch.device("mps")
