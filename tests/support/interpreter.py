"""Two faults of Triton's interpreter that would hide or fake faults of ours."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def mend(monkeypatch):
    convert, patch_tensor = interpreter._convert_float, interpreter._patch_lang_tensor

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

    def patch_index_too(tensor, scope):  # NumPy 2.4 no longer takes a one-element array for a scalar
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_convert_float", convert_to_nearest)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)
