"""A diffusers VAE decoder through the backend: what is fused, whether the output is right, and how fast it is."""

from functools import partial

import torch

from fuse_kernels import hardware
from fuse_pass.backend import FusedBackend
from fuse_pass.report.recording import record

from . import timing

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-2}  # on the relative error of the whole image


def run() -> bool:
    """Print the account, and return whether the output agrees with eager's."""
    from diffusers import AutoencoderKL

    on_gpu = torch.cuda.is_available() and not hardware.unsupported(torch.device("cuda"))
    widths, side = ((128, 256, 512, 512), 128) if on_gpu else ((32, 64), 16)
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    where = torch.cuda.get_device_name() if on_gpu else "the CPU, with the rewrite forced: no supported GPU was found"
    print(f"Compiling diffusers' AutoencoderKL decoder (widths {widths}, random weights) on {where}.", flush=True)

    torch.manual_seed(0)
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=2 if on_gpu else 1,
    )
    decoder, latent = vae.decoder.to(device, dtype).eval(), torch.randn(1, 4, side, side, device=device, dtype=dtype)
    fused = torch.compile(decoder, backend=FusedBackend(force=not on_gpu))
    with torch.no_grad():
        with record() as report:
            image = fused(latent).float()
        expected = decoder(latent).float()
        error = ((image - expected).norm() / expected.norm()).item()
        agrees = error <= TOLERANCE[dtype]
        print(f"\n{report}\n")
        print(
            f"The output {'matches' if agrees else 'DOES NOT match'} eager's: relative error {error:.1e}.", flush=True
        )
        if not on_gpu:
            print("Nothing was timed, since there is no GPU.")
            return agrees
        rivals = {"eager": decoder, "Inductor": torch.compile(decoder), "fuse_pass": fused}
        flush = timing.cache_flusher()
        times = timing.medians(
            {name: timing.timed(partial(call, latent), False, flush) for name, call in rivals.items()}
        )
    for name, micros in times.items():
        print(f"{name:>10}: {micros / 1e3:6.1f} ms, {times['Inductor'] / micros:.2f}x Inductor's speed")
    return agrees
