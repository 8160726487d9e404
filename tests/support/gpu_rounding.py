"""Importing this mends the kernel interpreter's cast to FP8.

Its own loses the carry when it rounds up to a power of two, which a GPU does not.
"""

import torch
from triton.runtime import interpreter


def to_fp8(_, source, kind, rounding):
    assert (kind.scalar.is_fp8e4nv(), rounding.name) == (True, "RTNE")
    values = torch.tensor(source.data).to(torch.float8_e4m3fn).view(torch.uint8)
    return interpreter.TensorHandle(values.numpy(), kind.scalar)


interpreter.InterpreterBuilder.create_fp_to_fp = to_fp8
