"""SGLang's layers in a spawned process, compiled by the function that `--enable-torch-compile` uses for decoding."""

import multiprocessing
import sys
import types

import torch
from torch import Tensor, nn


class Layer(nn.Module):
    def __init__(self) -> None:
        from sglang.srt.layers.layernorm import RMSNorm

        super().__init__()
        self.norm, self.head_norm = RMSNorm(128), RMSNorm(32)

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.norm(x, residual)
        return self.head_norm(x.view(-1, 32)), residual


def scheduler() -> None:
    from sglang.srt.compilation.torch_compile_decoration import patch_model, set_torch_compile_config

    layer, args = Layer().bfloat16(), torch.randn(2, 4, 128).bfloat16().unbind()
    set_torch_compile_config()
    with patch_model(layer, True, 4, types.SimpleNamespace(ca_comm=None)) as forward, torch.no_grad():
        torch.testing.assert_close(forward(*args), layer(*args), rtol=0.02, atol=0.02)


if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=scheduler)
    process.start()
    process.join()
    sys.exit(process.exitcode)
