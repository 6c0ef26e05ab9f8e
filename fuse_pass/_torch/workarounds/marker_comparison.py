"""Dynamo is kept from breaking a graph at `tensor == "text"`. Needed up to torch 2.12.

The break splits a video VAE's decoder once its frame cache holds tensors in place of markers. Only an input is
compared the other way round: a trace that made the tensor itself would go on to unroll every frame.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fuse_pass._torch import imports
from fuse_pass._torch.dynamo import break_after, current_tracer

with imports.optional():
    from torch._dynamo import symbolic_convert
    from torch._dynamo.utils import ExactWeakKeyDictionary


def keep_whole(module: GraphModule) -> None:
    """A backend calls this. If the graph is a whole function, the comparison will not break its next trace."""
    tracer = None if torch.__version__ >= "2.13" else current_tracer()
    if tracer and not break_after(module):
        backends, backend = _whole_functions().get(tracer.f_code, []), _backend_of(tracer)
        _whole_functions()[tracer.f_code] = backends if backend in backends else [*backends, backend]


def _backend_of(tracer: Any) -> Any:
    return torch._dynamo.eval_frame.innermost_backend(tracer.output.compiler_fn)


@functools.cache
def _whole_functions() -> Any:
    """Return, for each function's code, the backends under which Dynamo traces the comparison as `"text" == tensor`."""
    whole, equal = ExactWeakKeyDictionary(), symbolic_convert.compare_op_handlers["=="]

    def either_way(tracer: Any, operands: Sequence[Any], kwargs: Any) -> Any:
        backends = whole.get(tracer.output.root_tx.f_code)
        if backends and _backend_of(tracer) in backends:
            left, right = (operand.realize() for operand in operands)
            marker = right.is_python_constant() and type(right.as_python_constant()) in (str, type(None))
            if marker and left.is_tensor() and left.source and left.python_type() in (torch.Tensor, torch.nn.Parameter):
                operands = [right, left]
        return equal(tracer, operands, kwargs)

    symbolic_convert.compare_op_handlers["=="] = either_way
    return whole
