"""`python -m tests.native.sanitized MODULE SEEDS` runs generated calls on a build of `colofast._C` with the sanitizer.

It prints each call before it makes it. With 0 seeds it reads past a tensor's end on purpose.
"""

import importlib.util
import itertools
import random
import sys
from array import array

import torch

EXTREMES = [torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 1e-44, 0.0]


def main(path, seeds):
    spec = importlib.util.spec_from_file_location("colofast._C", path)
    sys.modules["colofast._C"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    import colofast
    from colofast.ops import native
    from tests import checks
    from tests.native.cases import LARGE, MAKERS, generated

    assert native._C.__file__ == path
    if not seeds:
        x, rates = torch.ones(1, 2, 7), torch.ones(1, 1, 1)
        too_long = x.data_ptr(), array("q", (0, 1, 2, 8, 16, 8, 1)).tobytes()
        native.run("sat_rates", too_long, 2, 0.5, False, into=[rates])
        return
    torch.get_num_threads = lambda: 3
    for maker, seed in [*itertools.product(MAKERS, range(seeds)), *itertools.product(LARGE.values(), [0])]:
        op, inputs = generated(maker, seed)
        rng = random.Random(seed)
        for x in inputs:
            if x is not None and seed % 2:
                x[tuple(map(rng.randrange, x.shape))] = rng.choice(EXTREMES)
        for instruction_set in native._C.INSTRUCTION_SETS:
            native.INSTRUCTION_SET = instruction_set
            print(maker.__name__, seed, instruction_set, flush=True)
            with colofast.backend("native"):
                op(*inputs)
                checks.outputs_and_gradients(op, inputs)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
