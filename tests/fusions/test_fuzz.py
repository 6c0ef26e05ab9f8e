"""Random graphs near our families, rewritten and run through the kernels, against the same graph left as it is."""

import pytest
import torch

from fuse_pass.options import Options
from tests.support.checking import Trap, aliases, compare, observe
from tests.support.fuzzing import generate
from tests.support.graphs import rewriting
from tests.support.rows import both_ways


@pytest.mark.many
def test_a_perturbed_graph_keeps_its_values(seed, kernels):
    """Each site is held to eager on its own inputs. Later steps can magnify a rounding, so the ends get more room."""
    fn, args, source = generate(seed)
    trap, args = Trap(fn, []), tuple(arg.to(kernels) for arg in args)
    print(source)
    try:
        want = observe(trap, torch.compile(fn, backend="aot_eager"), args)
    except RuntimeError:
        pytest.skip("PyTorch refuses it")
    for verify in (False, True):
        torch.compiler.reset()
        backend, _ = rewriting(Options(force=True, verify=verify))
        with both_ways():
            got = observe(trap, torch.compile(fn, backend=backend, fullgraph=True, dynamic=seed % 8 == 0), args)
        assert aliases(got) == aliases(want)
        for name, tensor in want.items():
            if ".flip(" in source:  # its decomposition, and so Inductor, has other strides than eager
                got[name], tensor = got[name].contiguous(), tensor.contiguous()
            compare(name, got[name], tensor, 1e-3 if args[0].dtype == torch.float32 else 0.1)
