"""python -m tests.aot [OP ...] [--full]: compile kernels for sm_80, sm_89, sm_90, sm_100 and sm_120, with no GPU."""

import argparse
import importlib
import sys

from tests.aot import OPS
from tests.aot.harness import SHARED_MEMORY_KIB, compile_launches, faults, resources, sampled_architectures

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("ops", nargs="*", default=OPS)
parser.add_argument("--full", action="store_true", help="every shipped configuration on every architecture")
parser.add_argument("--sm", type=int, nargs="+", choices=list(SHARED_MEMORY_KIB), help="in place of two for each case")
options = parser.parse_args()
chosen = options.sm or (list(SHARED_MEMORY_KIB) if options.full else None)

failed = False
for op in options.ops:
    for turn, case in enumerate(importlib.import_module(f"tests.aot.{op}").cases(options.full), OPS.index(op)):
        for capability in (sm for sm in chosen or sampled_architectures(case, turn) if sm >= case.oldest):
            kernels = compile_launches(case.run, capability)
            assert kernels, f"{case.name} launched nothing"
            for kernel in kernels:
                found = list(faults(kernel, case, capability))
                failed |= bool(found)
                usage = f"{resources(kernel)[0]} registers, {kernel.metadata.shared} bytes shared"
                verdict = "FAULT: " + "; ".join(found) if found else "ok"
                print(f"sm_{capability} {kernel.name} [{case.name}] {usage}: {verdict}", flush=True)
sys.exit(failed)
