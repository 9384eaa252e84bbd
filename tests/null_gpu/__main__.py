"""Runs a Python program on the null GPU."""

import argparse
import os
import sys

from tests.null_gpu.library import environment, obstacle

parser = argparse.ArgumentParser(prog="python -m tests.null_gpu", description=__doc__)
parser.add_argument("--sm", type=int, default=90, help="the architecture: 75 is a T4, and 90 an H100")
parser.add_argument("--gib", type=float, default=80, help="the memory of each card")
parser.add_argument("--gpus", type=int, default=1, help="the number of cards")
parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
parser.add_argument("program", help="a script or a module")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
if reason := obstacle():
    parser.error(reason)
command = [sys.executable, *["-m"] * options.is_module, options.program, *options.arguments]
os.execve(sys.executable, command, environment(options.sm, options.gib, options.gpus))
