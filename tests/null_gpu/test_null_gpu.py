"""The null GPU itself counts what was asked of it, and refuses what a card would."""

import pytest
import torch

from tests.null_gpu import marked, run


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def exercise():
    x = torch.empty(2**28, device="cuda")
    with marked("eager"):
        torch.ones(2).cuda()
        (x + x).sum().item()
    with marked("library"):
        image = x[:144].view(1, 4, 6, 6).bfloat16()
        torch.conv2d(image, image.view(4, 4, 3, 3)) @ image[0, 0, :4, :4].contiguous()
    with marked("graph"):
        graph = capture(lambda: x.add_(1).mul_(2))
        for _ in range(3):
            graph.replay()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**30, device="cuda")
    torch.empty(2**30 - 2**20, device="cuda:1")
    with marked("read in a capture"), pytest.raises(RuntimeError):
        capture(lambda: x[0].item())
    return torch.cuda.get_device_capability(), torch.cuda.device_count()


def test_counts_and_refusals():
    outcome = run(exercise, sm=86, gib=4, gpus=2)
    eager, library, graph, refused = outcome.blocks.values()
    assert outcome.result == [[8, 6], 2]
    assert (eager.copies_to_device, eager.copies_to_host, eager.synchronizations) == (1, 1, 2)
    assert eager.held_gib == 1 and 2 <= eager.peak_gib == outcome.peak_gib < 2.1
    assert "cudnnBackendExecute" in library.kernel_names and any("cublas" in name for name in library.kernel_names)
    assert (graph.captures, graph.replays, graph.replayed_kernels) == (1, 3, 6)
    assert not graph.violations
    assert refused.captures == 0 and refused.violations == ["cudaStreamSynchronize during a capture"]
