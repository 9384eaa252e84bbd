"""python -m tests.aot [OP ...] [--full]: compile kernels for sm_80, sm_89 and sm_90, with no GPU."""

import argparse
import importlib
import sys

from tests.aot import OPS
from tests.aot.harness import SHARED_MEMORY_KIB, compile_launches, faults, resources

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("ops", nargs="*", default=OPS)
parser.add_argument("--full", action="store_true", help="every shipped configuration, not a sample")
parser.add_argument("--sm", type=int, nargs="+", default=list(SHARED_MEMORY_KIB), choices=list(SHARED_MEMORY_KIB))
options = parser.parse_args()

failed = False
for op in options.ops:
    for case in importlib.import_module(f"tests.aot.{op}").cases(options.full):
        for capability in (sm for sm in options.sm if sm >= case.oldest):
            kernels = compile_launches(case.run, capability)
            assert kernels, f"{case.name} launched nothing"
            for kernel in kernels:
                found = list(faults(kernel, case, capability))
                failed |= bool(found)
                usage = f"{resources(kernel)[0]} registers, {kernel.metadata.shared} bytes shared"
                verdict = "FAULT: " + "; ".join(found) if found else "ok"
                print(f"sm_{capability} {kernel.name} [{case.name}] {usage}: {verdict}", flush=True)
sys.exit(failed)
