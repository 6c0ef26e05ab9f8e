"""Faults of Triton's interpreter that would hide or fake faults of ours."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def fma(a, b, c):
    """Of fp32 arrays, whose product is exact in fp64."""
    return (np.float64(a) * b + c).astype(np.float32)


def mend(monkeypatch):
    convert, patch_tensor = interpreter._convert_float, interpreter._patch_lang_tensor
    splat = interpreter.InterpreterBuilder.create_splat

    def convert_to_nearest(values, source, target, mode):  # the original truncates, and mangles subnormals
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.from_numpy(np.array(values)).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return np.array(values).astype(np.uint32) << 16
        if (source, target) == (tl.float32, tl.float8e4nv):  # as on the card, it saturates
            return torch.from_numpy(np.array(values)).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if (source, target) == (tl.float8e4nv, tl.float32):
            return torch.from_numpy(np.array(values)).view(torch.float8_e4m3fn).float().view(torch.uint32).numpy()
        return convert(values, source, target, mode)

    def fuse(_, a, b, c):  # in Triton 3.6 it rounds twice
        result = fma(a.data, b.data, c.data) if c.dtype.scalar == tl.float32 else a.data * b.data + c.data
        return interpreter.TensorHandle(result, c.dtype.scalar)

    def patch_index_too(tensor, scope):  # NumPy 2.4 no longer takes a one-element array for a scalar
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def splat_as_it_is(builder, shape, scalar):  # a comparison's result has the type of its operands
        truth = scalar.data.dtype == np.bool_
        return splat(builder, shape, interpreter.TensorHandle(scalar.data, tl.int1) if truth else scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", splat_as_it_is)
    monkeypatch.setattr(interpreter, "_convert_float", convert_to_nearest)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_fma", fuse)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)
