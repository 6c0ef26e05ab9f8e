"""The one declaration of an op, from which its schema, its CPU and GPU paths and its fake are made."""

import abc
import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import hardware
from ._torch import write_order
from .overlap import share_memory
from .plan import Plan, map_tensors, run
from .sizes import Size

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclasses.dataclass
class Op(abc.ABC):
    """One call of an op. The fields of a subclass are the op's arguments."""

    overload: ClassVar[Any]  # torch.ops.fuse_pass.NAME.default
    mutates: ClassVar[tuple[str, ...]] = ()  # the fields that it writes to. If there are any, it returns nothing.

    @abc.abstractmethod
    def unsupported(self) -> str | None:
        """Return what is wrong with the arguments, or None. `no_kernel` speaks for the device."""

    @abc.abstractmethod
    def outputs(self) -> list[Tensor]:
        """Return empty tensors with the shapes, dtypes and strides of the results."""

    @abc.abstractmethod
    def reference(self) -> list[Tensor]:
        """Return the values of the results, in plain PyTorch and with any strides."""

    @abc.abstractmethod
    def plan(self, multiprocessors: int, spare: Collection[Tensor] = (), steady: Collection[Tensor] = ()) -> Plan:
        """Return the launches that fill `outputs()` on a card of that size.

        They may write over the `spare` inputs. No kernel that may still be running writes a `steady` one.
        """

    def preferred_order(self) -> tuple[int, ...]:
        """Return the memory order that suits its large inputs, if any does."""
        return ()

    def arguments(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def tensor_arguments(self) -> list[Tensor]:
        tensors: list[Tensor] = []
        map_tensors(tensors.append, self.arguments())
        return tensors

    def devices(self) -> list[torch.device]:
        """There must be only one."""
        return list(dict.fromkeys(tensor.device for tensor in self.tensor_arguments()))

    def no_kernel(self, device: torch.device) -> str | None:
        """Return why its kernels cannot run there. The reference then does."""
        return hardware.unsupported(device)

    def __call__(self) -> list[Tensor]:
        return self.overload(*self.arguments())

    def run_reference(self) -> list[Tensor]:
        outputs = self._checked().outputs()
        return [output.copy_(value) for output, value in zip(outputs, self.reference(), strict=True)]

    def run_kernels(self, multiprocessors: int) -> list[Tensor]:
        def describe(t: Tensor) -> _Layout:
            return _Layout(t.shape, t.stride(), t.dtype)

        key = tuple(tuple(a) if isinstance(a, list) else a for a in map_tensors(describe, self.arguments()))
        if len(devices := self.devices()) > 1:
            self._checked()
        plan, stand_ins = _cached_plan(type(self), key, multiprocessors)
        return run(plan, dict(zip(map(id, stand_ins), self.tensor_arguments(), strict=True)), devices[0])

    def require_apart(self) -> None:
        """A program may read what another has already written, so what is written may be no other argument too."""
        written, given = [tensor for name in self.mutates for tensor in getattr(self, name)], self.tensor_arguments()
        for target in written:
            if sum(share_memory(target, tensor) for tensor in given) > 1:
                raise ValueError(f"{self.overload.name()}: a tensor that is written shares memory with another")

    def _checked(self) -> "Op":
        devices = sorted(map(str, self.devices()))
        reason = f"the tensors are on {' and '.join(devices)}" if len(devices) > 1 else self.unsupported()
        if reason:
            raise ValueError(f"{self.overload.name()}: {reason}")
        return self


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@functools.lru_cache(maxsize=1024)
def _cached_plan(kind: type[Op], key: tuple[Any, ...], multiprocessors: int) -> tuple[Plan, list[Tensor]]:
    """Planning costs more than a small kernel takes, so calls that differ only in their data share a plan."""
    stand_ins: list[Tensor] = []

    def rebuild(value: Any) -> Any:
        if isinstance(value, _Layout):
            stand_ins.append(torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta"))
            return stand_ins[-1]
        return [rebuild(item) for item in value] if isinstance(value, tuple) else value

    return kind(*rebuild(key))._checked().plan(multiprocessors), stand_ins


OPS: dict[str, type[Op]] = {}
Declared = TypeVar("Declared", bound=type[Op])


def declare(name: str, kind: Declared) -> Declared:
    """Register the dataclass `kind` as `torch.ops.fuse_pass.<name>`."""

    def call(*args: Any) -> list[Tensor] | None:
        op = kind(*args)
        op.require_apart()
        device = op.devices()[0]
        results = op.run_reference() if op.no_kernel(device) else op.run_kernels(hardware.multiprocessors(device))
        return None if kind.mutates else results

    def fake(*args: Any) -> list[Tensor] | None:
        if kind.mutates:  # whichever backend is tracing it
            write_order.order_inductors_writes()
        results = kind(*args)._checked().outputs()
        return None if kind.mutates else results

    arguments = [_schema_argument(p, p.name in kind.mutates) for p in inspect.signature(kind).parameters.values()]
    schema = f"({', '.join(arguments)}) -> {'()' if kind.mutates else 'Tensor[]'}"
    torch.library.custom_op(f"fuse_pass::{name}", call, mutates_args=kind.mutates, schema=schema).register_fake(fake)
    kind.overload = getattr(torch.ops.fuse_pass, name).default
    OPS[name] = kind
    return kind


def composite(name: str, schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Wrap a function that Dynamo cannot trace. Dynamo sees an op, and the next stage of tracing sees the body.

    A cache is keyed on Dynamo's graph, so the op's first argument is a hash of the source that the body stands on.
    """

    def wrap(body: Callable[..., Any]) -> Callable[..., Any]:
        torch.library.define(f"fuse_pass::{name}", schema.replace("(", "(str source, ", 1))
        torch.library.impl(f"fuse_pass::{name}", "CompositeImplicitAutograd", lambda _, *args: body(*args))
        op = getattr(torch.ops.fuse_pass, name)
        return lambda *args: op(SOURCE, *args) if torch.compiler.is_compiling() else body(*args)

    return wrap


def source_hash(*packages: str) -> str:
    """Return a hash of the Python files in the packages that hold these files."""
    digest = hashlib.sha256()
    for path in (path for package in packages for path in sorted(Path(package).parent.rglob("*.py"))):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:32]


SOURCE = source_hash(__file__)


def _schema_argument(parameter: inspect.Parameter, mutated: bool) -> str:
    types: dict[Any, str] = {
        Tensor: "Tensor",
        Tensor | None: "Tensor?",
        list[Tensor]: "Tensor[]",
        bool: "bool",
        int: "int",
        list[int]: "int[]",
        list[Size]: "SymInt[]",
        float: "float",
        str: "str",
    }
    declared = f"{types[parameter.annotation]} {parameter.name}"
    if mutated:
        return declared.replace("Tensor", "Tensor(a!)")
    if parameter.default is parameter.empty:
        return declared
    return f"{declared}={[] if declared.split()[0].endswith('[]') else parameter.default!r}"
