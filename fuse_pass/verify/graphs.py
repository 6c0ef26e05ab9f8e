"""Under `verify`, a graph also runs as it is compiled without the checks of its sites, and is held against eager.

Those checks keep old values alive and so stop Inductor from working in place. A fault of aliasing shows only here.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fuse_pass._torch import tensor_meta
from fuse_pass.dynamo_graph import written_inputs
from fuse_pass.tools import snapshot

from . import agreement
from .sites import VerificationError


class _NanForUninitialised(torch.overrides.TorchFunctionMode):
    """Values that are NaN in eager are not compared."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        empty = func in (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided)
        return result.fill_(torch.nan) if empty and result.is_floating_point() else result


def checked(module: GraphModule, compiled: Callable[..., Any], with_checks: Callable[..., Any]) -> Callable[..., Any]:
    """Return `compiled`, which raises if it is much further from eager than the graph `with_checks` is."""
    inputs, written = module.graph.find_nodes(op="placeholder"), written_inputs(module)
    names = [str(node.target) for node in inputs]

    def in_eager(*args: Any) -> Any:
        with _NanForUninitialised():
            return module.forward(*args)

    def run(*args: Any) -> Any:
        places = [
            place
            for place, (node, arg) in enumerate(zip(inputs, args, strict=True))
            if isinstance(arg, Tensor) and (node in written or not isinstance(arg, torch.nn.Parameter))
        ]

        def seen(results: Any, args: Any) -> dict[str, Tensor]:
            outputs = {f"result {place}": result for place, result in enumerate(tensor_meta.tensors_in(results))}
            return outputs | {f"the input {names[place]}": args[place] for place in places}

        def on_copies(fn: Callable[..., Any]) -> dict[str, Tensor]:
            copies = dict(zip(places, copy.deepcopy([args[place].detach() for place in places]), strict=True))
            own = [copies.get(place, arg) for place, arg in enumerate(args)]
            with torch.no_grad(), snapshot.same_random_numbers():
                return seen(fn(*own), own)

        near, want, results = on_copies(with_checks), on_copies(in_eager), compiled(*args)
        for name, got in seen(results, args).items():
            if type(got) is Tensor and (difference := agreement.beyond(got.detach(), want[name], near[name])):
                raise VerificationError(
                    f"fuse_pass.verify: in the whole graph, {name} differs from eager: {difference}"
                )
        return results

    return run
