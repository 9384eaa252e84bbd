"""Triton's interpreter, made to behave more like a GPU.

The stock one does arithmetic on the bits of bf16, rounds to fp8 wrongly, gives zeros in masked-off lanes where a GPU
gives anything, and runs programs one after another, which hides races between them.
"""

import os

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

# NumPy lacks these, so the interpreter holds their bits: the type that rounds to each, and the type of its bits.
ROUNDED_BY_TORCH = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


class RaceError(AssertionError):
    pass


def widened(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def rounded(values, dtype):
    rounding, bits = ROUNDED_BY_TORCH[dtype]
    return TensorHandle(torch.from_numpy(np.array(values, np.float32)).to(rounding).view(bits).numpy(), dtype)


class Accesses:
    """The addresses that a launch reads, or those that it writes, each with the number of its program."""

    def __init__(self):
        self.addresses, self.programs = [np.empty(0, np.uint64)], [0]

    def add(self, pointers, mask, program):
        pointers, mask = np.broadcast_arrays(pointers.data, mask.data)
        self.addresses.append(pointers[mask.astype(bool, copy=False)])
        self.programs.append(program)

    def flat(self):
        return np.concatenate(self.addresses), np.repeat(self.programs, [len(each) for each in self.addresses])


def find_race(reads, writes):
    written, writers = writes.flat()
    if not len(written):
        return None
    order = np.argsort(written, kind="stable")
    written, writers = written[order], writers[order]
    for verb, (addresses, programs) in {"writes": (written, writers), "reads": reads.flat()}.items():
        first = np.searchsorted(written, addresses).clip(max=len(written) - 1)
        for clash in np.flatnonzero((written[first] == addresses) & (writers[first] != programs)):
            return f"program {programs[clash]} {verb} an address that program {writers[first[clash]]} writes"
    return None


class StrictBuilder(interpreter.InterpreterBuilder):
    def get_bf16(self, value):
        return rounded([value], tl.bfloat16)

    def cast_impl(self, x, dtype):
        if dtype.scalar in ROUNDED_BY_TORCH:
            return rounded(widened(x).data, dtype.scalar)
        return super().cast_impl(widened(x), dtype)

    def create_fp_to_fp(self, x, dtype, rounding):
        if x.dtype.scalar.is_fp8():
            x = super().create_fp_to_fp(x, tl.float32, rounding)
        return self.cast_impl(x, dtype)

    def unary_op(self, x, op):
        return self._like(x, super().unary_op(widened(x), op))

    def binary_op(self, a, b, op):
        return self._like(a, super().binary_op(widened(a), widened(b), op))

    def create_fma(self, a, b, c):
        return self._like(c, super().create_fma(widened(a), widened(b), widened(c)))

    def create_dot(self, a, b, *rest):
        return super().create_dot(widened(a), widened(b), *rest)

    def _like(self, operand, result):
        is_bf16 = operand.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return rounded(result.data, tl.bfloat16) if is_bf16 else result

    def set_grid_dim(self, *grid):
        super().set_grid_dim(*grid)
        self.reads, self.writes, self.program = Accesses(), Accesses(), -1

    def set_grid_idx(self, *index):
        super().set_grid_idx(*index)
        self.program += 1

    def create_masked_load(self, pointers, mask, other, *rest):
        self.reads.add(pointers, mask, self.program)
        if other is None and pointers.get_element_ty().is_floating():
            nan = TensorHandle(np.full(pointers.data.shape, np.nan, np.float32), tl.float32)
            other = self.cast_impl(nan, pointers.get_element_ty())
        return super().create_masked_load(pointers, mask, other, *rest)

    def create_masked_store(self, pointers, values, mask, *rest):
        self.writes.add(pointers, mask, self.program)
        return super().create_masked_store(pointers, values, mask, *rest)


class StrictExecutor(interpreter.GridExecutor):
    def __call__(self, *args, **kwargs):
        super().__call__(*args, **kwargs)
        builder = interpreter.interpreter_builder
        if builder.program > 0 and (race := find_race(builder.reads, builder.writes)):
            raise RaceError(f"a race in {self.fn.__name__}: {race}")


def install():
    interpreter.interpreter_builder.__class__ = StrictBuilder
    interpreter.GridExecutor = StrictExecutor
    os.environ["COLOFAST_STRICT_INTERPRETER"] = "1"  # without which the ops refuse to interpret bf16
