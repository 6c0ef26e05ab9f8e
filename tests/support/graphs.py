"""The graph that the pass leaves, as text and as something to run, without waiting for Inductor's C++."""

import operator
import re
import textwrap
from dataclasses import dataclass

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from fuse_kernels.ir.text import LINE_BREAK
from fuse_kernels.op import OPS
from fuse_kernels.ops.rowwise import Rows
from fuse_pass import faults
from fuse_pass._torch import decompositions, fx_graph
from fuse_pass.exact import eager_ops
from fuse_pass.options import Options
from fuse_pass.passes import driver
from fuse_pass.report.entries import Report

from .checking import Trap, check
from .offline import on_fake_gpu

FORCE = Options(force=True)
VIEWS = ("view", "_unsafe_view", "reshape", "permute", "slice", "select", "split", "unsqueeze", "expand", "alias")
PROGRAMS = [kind.overload for kind in OPS.values() if issubclass(kind, Rows)]


@dataclass
class Rewritten:
    text: str
    report: Report

    @property
    def calls(self):
        """The names of the calls, in order."""
        return re.findall(r"^t\d+ = (\w+)\(", self.text, re.M)

    @property
    def work(self):
        """Those that are no views."""
        return [call for call in self.calls if call not in VIEWS]

    @property
    def fused(self):
        return self.report.fused["norm_act"]


def rewriting(options=FORCE, run=True):
    """A backend that applies the pass and generates no code, and what it made of its last graph."""
    result = Rewritten("", Report())

    def rewrite(module, _):
        result.report._extend(driver.run(module.graph, options, training=False))
        faults.warn(result.report)
        result.text = text_of(module.graph)
        if not options.exact:
            decompositions.decompose(decompositions.calls_of(module.graph, options.kept_whole))
        module.recompile()
        return module if run else lambda *_: [node.meta["val"] for node in module.graph.output_node().args[0]]

    table = decompositions.Table(options.kept_whole, eager_ops.DECOMPOSED if options.exact else None)
    return aot_autograd(fw_compiler=rewrite, decompositions=table, keep_inference_input_mutations=True), result


def rewritten(fn, *args, options=FORCE, fake_gpu=False, dynamic=False, identical=0.0, tolerance=None):
    """Unless the GPU is fake, the rewritten graph is also run, and must give eager's values, strides and aliasing."""
    backend, result = rewriting(options, run=not fake_gpu)
    if fake_gpu:
        fn, args = on_fake_gpu((fn, args))
        torch.compiler.reset()
        with torch.no_grad():
            torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)(*args)
    else:
        check(Trap(fn, [args], compile_kwargs={"dynamic": dynamic}, identical=identical, tolerance=tolerance), backend)
    return result


def text_of(graph):
    """One line a call. Inputs are in0, in1, ... as they are met; sizes, views of inputs and unpacking are left out."""
    names, inputs, lines = {}, {}, []

    def show(argument):
        if isinstance(argument, Node):
            return names.get(argument) or inputs.setdefault(argument, f"in{len(inputs)}")
        return f"[{', '.join(map(show, argument))}]" if isinstance(argument, list | tuple) else repr(argument)

    for node in graph.nodes:
        first = node.args[0] if node.args else None
        if (
            not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(node.meta.get("val")))
            and node.op != "output"
        ):
            names[node] = "size"
        elif node.op == "placeholder":
            continue
        elif node.op == "output":
            lines.append(f"return {show(first)[1:-1]}")
        elif node.target is fx_graph.functionalised or node.target in PROGRAMS:
            given = dict(zip(("name", "inputs", "program", "sizes"), node.args, strict=False)) | node.kwargs
            names[node] = f"t{len(lines)}"
            targets = f" into {show(given['_all_bases'])}" if "_all_bases" in given else ""
            options = "".join(
                f", {key}={given[key]!r}" for key in ("pad", "pad_modes", "groups", "eps") if key in given
            )
            program = textwrap.indent(given["program"].replace(LINE_BREAK, "\n"), "    ")
            lines.append(
                f"{names[node]} = {given['name']}({show(given['inputs'])[1:-1]}{options}){targets}:\n{program}"
            )
        elif node.op == "get_attr":
            names[node] = "constant"
        elif node.target is operator.getitem:
            names[node] = names[first] + f".{node.args[1]}" * (node.args[1] > 0)
        elif node.target is torch.ops.aten.reshape.default and first.op == "placeholder":
            names[node] = show(first)
        else:
            name = node.target.__name__.split(".")[0]
            options = {
                key: value for key, value in node.kwargs.items() if key not in ("device", "layout", "pin_memory")
            }
            given = [*map(show, node.args), *(f"{key}={show(value)}" for key, value in options.items())]
            names[node] = f"t{len(lines)}"
            lines.append(f"{names[node]} = {name}({', '.join(given[:3] if name == 'convolution' else given)})")
    return "\n".join(lines)
