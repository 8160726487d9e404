"""Compile for sm_90 each kernel that a step of a checkpoint launches, with that launch's types."""

import itertools
import json
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from headrace.core.checkpoint import Architecture
from headrace.runtime.engine.adapters import AdaptedContext, Adapters
from headrace.runtime.engine.attention import cache_shape
from headrace.runtime.engine.fast.adapting import FusedUpdates, bank_tables
from headrace.runtime.engine.fast.context import FusedContext
from headrace.runtime.engine.model import Model
from headrace.runtime.engine.weights import Weights

compiled = []


def compile_instead(kernel, *arguments, grid, warmup, **named):
    constants = {name: named.pop(name) for name in kernel.arg_names[len(arguments) :]}
    types = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
    # As a real launch does, it makes a constant of each 1, and notes each multiple of 16.
    numbers = {at: each for at, each in enumerate(arguments) if type(each) is int}
    constants |= {kernel.arg_names[at]: 1 for at, each in numbers.items() if each == 1}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, each in enumerate(arguments)
        if (each.data_ptr() if isinstance(each, torch.Tensor) else numbers.get(index, 1)) % 16 == 0
    }
    source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
    result = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=named)
    assert result.asm["cubin"]
    compiled.append(
        {
            "name": result.name,
            "shared_bytes": result.metadata.shared,
            "uses_tensor_cores": "mma" in result.asm["ptx"],
            "makes_fp8": "e4m3" in result.asm["ptx"],
        }
    )


JITFunction.run = compile_instead
for folder, quantizes in itertools.product(map(Path, sys.argv[1:]), (False, True)):
    shape = Architecture.read(folder)
    weights = Weights(folder, torch.device("cpu"), torch.bfloat16, quantizes=quantizes, scaled=True)
    model = Model(weights, shape)
    cache = torch.empty(cache_shape(shape, 16), dtype=torch.bfloat16)
    context = FusedContext(model, cache, torch.zeros(16, dtype=torch.int32), 48, 4)
    model(context.tokens, context)
    if (folder / "adapter").exists():
        adapters = Adapters({"only": folder / "adapter"}, weights, shape)
        updates = FusedUpdates(bank_tables(adapters), 48, model.device)
        model(context.tokens, AdaptedContext(context, adapters, updates))
print(json.dumps(compiled))
