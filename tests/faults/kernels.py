"""Kernels from a few lines of text, beside the same lines run as plain Python."""

import itertools
import linecache
import textwrap

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

EVERY_BACKEND = pytest.mark.backends("cpu", "emulator", "cuda", "triton")
_cells = itertools.count()


def kernel_of(body, tensors, blocks=1, threads=64, **names):
    """Its parameters are the tensors, with their shapes and types."""
    parameters = ", ".join(f"{name}: T.Tensor({tuple(x.shape)}, {x.dtype})" for name, x in tensors.items())
    text = f"@tile_dsl.jit\ndef kernel({parameters}):\n    with T.Kernel({blocks}, threads={threads}) as block:\n"
    text += textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8) + "\n"
    file = f"<kernel {next(_cells)}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope = {"tile_dsl": tile_dsl, "T": T, "torch": torch, "__name__": file, **names}
    exec(compile(text, file, "exec", dont_inherit=True), scope)
    return scope["kernel"]


def run(body, device, blocks=1, threads=64, names=None, **tensors):
    """The last tensor, once the kernel has run on copies of them all."""
    tensors = {name: tensor.clone().to(device) for name, tensor in tensors.items()}
    kernel_of(body, tensors, blocks, threads, **(names or {}))(*tensors.values())
    return [*tensors.values()][-1].cpu()
