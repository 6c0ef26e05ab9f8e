"""Waits for a stream, an event or the device. Under torch 2.11 Dynamo captures them and AOTAutograd drops them.

Inductor runs such a graph on one stream, so it is enough to wait around it: in front for the work of others, and
behind for the graph's own. Later releases keep a wait, but may move a write to an input behind it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from . import faults
from . import torch_internals as internals
from .captured import all_nodes, argument, tensors_of

METHODS = ("synchronize", "wait_stream", "wait_event", "record_event")
KEPT = ("streams.synchronize_stream", "streams.synchronize_event", "streams.synchronize_device")


class Call(NamedTuple):
    target: Any  # a function, or the name of a method
    args: tuple[Any, ...]  # a node stands for an input of the graph, a stream or an event

    def __call__(self, values: dict[Node, Any]) -> None:
        args: Any = map_arg(self.args, values.__getitem__)
        if isinstance(self.target, str):
            getattr(args[0], self.target)(*args[1:])
        else:
            self.target(*args)


class Waits:
    """Those of Dynamo's graph. A copy to the host in front of one is made blocking, as the graph may read it."""

    def __init__(self, module: GraphModule) -> None:
        self._graph = module.graph
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.places: dict[Node, int] = {}  # of streams and events, in Dynamo's table
        self.before: list[Call] = []
        self.after: list[Call] = []
        self._recorded: dict[Node, Node] = {}  # for each event that the graph records, the stream
        self._postponed: set[Node] = set()  # the events that are recorded behind the graph
        self._unsure: set[Node] = set()  # those that a subgraph records, which may be a branch that is not taken
        late = False  # whether the graph has done any work yet
        copies: list[Node] = []  # since the last wait
        for node in all_nodes(module, backward=False):
            if _is_dropped(node):
                self._restore(node, late)
                while copies:
                    _block_copy_to_host(copies.pop())
            elif node.op.startswith("call"):
                self._note(node, late)
                late = late or bool(tensors_of([node, *node.all_input_nodes]))
                if node.target in ("to", "copy_"):
                    copies.append(node)

    def _note(self, call: Node, late: bool) -> None:
        """Of a call that torch does not drop."""
        if (place := internals.place_of_stream_or_event(call)) is not None:
            self.places[call] = place
        elif str(call.target) == "streams.record_event":
            for event, stream in self._events_and_streams(call):
                self._mark(event, stream, call)
                if event in self._postponed:  # this record must stay the last
                    self._postpone(event, stream)
        elif str(call.target) == "streams.wait_event":
            for event, stream in self._events_and_streams(call):
                if event in self._postponed:
                    self._add(Call("wait_stream", (stream, self._recorded[event])), early=True, late=late)
        elif str(call.target) in KEPT:
            self.after += [Call(call.target, call.args)] * late

    def _events_and_streams(self, call: Node) -> Iterator[tuple[Node, Node]]:
        """Of an operator that is given their places."""
        events, streams = ([node for node, place in self.places.items() if place == arg] for arg in call.args)
        return zip(events, streams, strict=False)

    def _restore(self, wait: Node, late: bool) -> None:
        args: list[Any] = list(map_arg([*wait.args, *wait.kwargs.values()], self._outermost))
        if wait.target == "record_event":
            self._restore_record(wait, *args)
        else:
            self._restore_wait(wait, args, late)

    def _restore_record(self, record: Node, stream: Node, event: Node | None = None) -> None:
        """Never in front of the graph, which may still wait for the event's last record."""
        self._mark(event or record, stream, record)
        if event:
            self._postpone(event, stream)
        elif internals.outlives_the_graph(new := record.meta["example_value"]):
            self._add(Call("record_event", (stream, new)), early=False, late=True)

    def _restore_wait(self, wait: Node, args: list[Any], late: bool) -> None:
        """For an event that the graph records, its stream stands in."""
        event = args[-1] if args and isinstance(args[-1], Node) else None
        if event in self._recorded:
            target = "wait_stream" if wait.target == "wait_event" else wait.target
            self._add(Call(target, (*args[:-1], self._recorded[event])), early=True, late=late)
        if event not in self._recorded or (event in self._unsure and event.target != "record_event"):
            self._add(Call(wait.target, tuple(args)), early=True, late=late)

    def _mark(self, event: Node, stream: Node, record: Node) -> None:
        self._recorded[event] = stream
        if record.graph is not self._graph:
            self._unsure.add(event)

    def _postpone(self, event: Node, stream: Node) -> None:
        self._postponed.add(event)
        self._add(Call("record_event", (stream, event)), early=False, late=True)

    def _add(self, call: Call, early: bool, late: bool) -> None:
        if all(arg in self.places or arg in self.inputs for arg in call.args if isinstance(arg, Node)):
            self.before += [call] * early
            self.after += [call] * late
        else:
            faults.warn_of_lost_wait(str(call.target))

    def _outermost(self, node: Node) -> Node:
        """The first node with the same value. A subgraph gets a stream as an input of its own."""
        if node.target == "record_event" and (given := argument(node, 1, "event")):
            return self._outermost(given)
        value = node.meta.get("example_value")
        nodes = (*self.inputs, *self.places, *self._recorded) if node.op == "placeholder" else ()
        return next((other for other in nodes if other.meta.get("example_value") is value), node)

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        if not self.before and not self.after:
            return compiled
        given = {arg for call in (*self.before, *self.after) for arg in call.args if isinstance(arg, Node)}
        inputs = {node: place for place, node in enumerate(self.inputs) if node in given}

        def run(*args: Any) -> Any:
            # At once, since another thread's call may refill the table.
            values = {node: internals.stream_or_event(place) for node, place in self.places.items()}
            values = {node: _as_cuda(value) for node, value in values.items()}
            values |= {node: args[place] for node, place in inputs.items()}
            for call in self.before:
                call(values)
            results = compiled(*args)
            for call in self.after:
                call(values)
            return results

        return run


def _is_dropped(node: Node) -> bool:
    if node.op == "call_method" and node.target in METHODS:
        return isinstance(node.all_input_nodes[0].meta.get("example_value"), torch.Stream | torch.Event)
    return node.target is torch.accelerator.synchronize


def _block_copy_to_host(node: Node) -> None:
    if all(result.is_cpu for result in tensors_of([node])):
        if "non_blocking" in node.kwargs:
            node.update_kwarg("non_blocking", False)
        else:
            for place in [place for place in range(2, len(node.args)) if isinstance(node.args[place], bool)][:1]:
                node.update_arg(place, False)
        node.graph.owning_module.recompile()


def _as_cuda(given: Any) -> Any:
    """Dynamo makes the current stream a plain `torch.Stream`, which does not wait for a `torch.cuda.Event`."""
    if type(given) is not torch.Stream or given.device.type != "cuda":
        return given
    return torch.cuda.Stream(stream_id=given.stream_id, device_index=given.device_index, device_type=given.device_type)
