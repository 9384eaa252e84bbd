import dataclasses

import pytest
import torch

from bench.cases import endogen_decoding as cases
from bench.measure import measure
from bench.rivals.endogen_decoder import compiled_decoder, eager_decoder
from tests.decoding import random_gpt


@pytest.mark.parametrize("rival", [eager_decoder, compiled_decoder])
def test_the_rivals_decode_the_same_greedy_tokens_twice(rival):
    model, labels = random_gpt(grid_size=4), torch.tensor([[2], [0]])
    with torch.compiler.set_stance("force_eager"):
        generate = rival(model, labels, 1)
        assert torch.equal(generate(), model.generate(labels, temperature=0))
        assert torch.equal(generate(), model.generate(labels, temperature=0))


def test_a_decoder_that_draws_unlikely_tokens_gets_no_time():
    workload = list(cases.workloads("small"))[1]

    def build(device):
        providers = workload.build(device)
        return providers | {"shifted": lambda: lambda: providers["eager"]()().roll(1, 1)}

    rows = measure(dataclasses.replace(workload, build=build), torch.device("cpu"), ["colofast", "shifted"])
    assert [(row["provider"], "ms" in row) for row in rows] == [("colofast", True), ("shifted", False)]
