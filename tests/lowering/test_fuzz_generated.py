"""Random programs with views and in-place writes, through the code that the backend generates for a GPU."""

import contextlib

import pytest
import torch
from torch._inductor.exc import InductorError

import fuse_pass
from tests.support import emulation, fuzzing, mutating, offline
from tests.support.checking import Trap, aliases, compare, observe

GENERATORS = {"caches": mutating.generate, "chains": fuzzing.generate}


def how(seed):
    """The default backend, mostly. At these sizes it leaves many sites, which `force` reaches."""
    return {"backend": fuse_pass.FusedBackend(force=seed % 4 == 3)}


def code_for(kind, seed):
    fn, args, _ = GENERATORS[kind](seed)
    try:
        return offline.generated_code(fn, args, **how(seed))
    except InductorError as error:
        ours = RuntimeError(str(error))  # which, unlike the original, can be sent to another process
    with contextlib.suppress(InductorError):
        offline.generated_code(fn, args)
        raise ours
    return None


@pytest.mark.parametrize("kind", ["caches", pytest.param("chains", marks=pytest.mark.slow)])
@pytest.mark.many
def test_generated_code_gives_eagers_values(kind, seed, kernels, pretending):
    fn, args, source = GENERATORS[kind](seed)
    trap, args = Trap(fn, []), tuple(arg.to(kernels) for arg in args)
    print(source)
    try:
        want = observe(trap, fn, args)
        traced = observe(trap, torch.compile(fn, backend="aot_eager", fullgraph=True), args)
    except RuntimeError:
        pytest.skip("PyTorch refuses it")
    if any(tensor.isnan().any() for name, tensor in want.items() if name.startswith("output")):
        pytest.skip("eager divides 0 by 0 in fp16, where Inductor's own kernels keep fp32")
    torch.compiler.reset()
    if kernels == "cuda":
        with fuse_pass.record() as report:
            got = observe(trap, torch.compile(fn, fullgraph=True, **how(seed)), args)
        ours = bool(report.fused) or "fused_inplace" in source
    else:
        code = pretending(code_for, kind, seed) or pytest.skip("stock Inductor cannot compile it either")
        ours = any(name.startswith("fuse_pass") for name in offline.launches(code))
        got = ours and observe(trap, torch.compile(fn, backend=emulation.backend_running(code), fullgraph=True), args)
    if not ours:
        pytest.skip("the code is Inductor's alone")
    assert aliases(got) == aliases(traced)
    for name, tensor in want.items():
        compare(name, got[name].contiguous(), tensor.contiguous(), 1e-3 if args[0].dtype == torch.float32 else 0.1)
