"""The row kernels beside their reference, for whatever programs a test's graph runs."""

import contextlib
import copy
import dataclasses
from unittest import mock

import torch

from fuse_kernels.ops.rowwise import Rows

from .graphs import rewriting, rewritten


def assert_same(got, want):
    """Only the order of a sum may differ, which seldom survives a rounding."""
    assert (got.shape, got.stride(), got.dtype) == (want.shape, want.stride(), want.dtype)
    if got.itemsize == 1:  # a key may move by one fp8 step, and a scale in its last bits
        assert (got.view(torch.uint8) != want.view(torch.uint8)).sum() <= 8 + 0.001 * got.numel()
        return
    differing = ~torch.isclose(got, want, rtol=1e-5, atol=1e-5, equal_nan=True)
    assert differing.sum() <= 4 + 0.01 * got.numel()
    torch.testing.assert_close(got, want, rtol=3e-2, atol=3e-2, equal_nan=True)


@contextlib.contextmanager
def both_ways(card=None):
    """Inside, an op runs its kernel and its reference, and they must agree. Yields the list of those calls.

    `card` is a number of multiprocessors to plan for. With a few, small tensors get the tiles of large ones.
    """
    calls, reference, kernels, empty = [], Rows.run_reference, Rows.run_kernels, torch.empty_strided

    def poisoned(*args, **kwargs):  # an element that no kernel writes stays NaN
        tensor = empty(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    def run(op, multiprocessors=132):
        copies = {name: [_copy(t) for t in getattr(op, name)] for name in op.mutates}
        want = reference(dataclasses.replace(op, **copies))
        with mock.patch("torch.empty_strided", poisoned):
            got = kernels(op, card or multiprocessors)
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
        calls.append(op)
        return got

    with mock.patch.object(Rows, "run_reference", run), mock.patch.object(Rows, "run_kernels", run):
        yield calls


def only_kernels():
    """Inside, a row op runs its kernel on a CPU too."""
    return mock.patch.object(Rows, "run_reference", lambda op: op.run_kernels(132))


def _copy(tensor):
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def fused(fn, *args, kernels=None, **options):
    """The forced rewrite, which must keep nearly all of eager's bits. With `kernels`, they run on that device."""
    options = {"identical": 0.99} | options
    if kernels is None:
        return rewritten(fn, *args, **options)
    with both_ways() as calls:
        result = rewritten(fn, *(arg.to(kernels) if torch.is_tensor(arg) else arg for arg in args), **options)
    assert calls, result.report
    return result


def assert_same_bytes(fn, args, backend, **compile_kwargs):
    """The order of a sum may move a key by one step, or a scale in its last bits; at these sizes that is rare."""
    want, got = copy.deepcopy(args), copy.deepcopy(args)
    with torch.no_grad():
        results = fn(*want) or (), torch.compile(fn, backend=backend, fullgraph=True, **compile_kwargs)(*got) or ()
    for a, b in zip([*want, *results[0]], [*got, *results[1]], strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert (a.flatten().view(torch.uint8) != b.flatten().view(torch.uint8)).sum() <= 1


def stored(fn, args, kernels, **compile_kwargs):
    """The forced rewrite, whose kernel must leave eager's bytes in every argument."""
    backend, result = rewriting()
    with both_ways() as calls:
        assert_same_bytes(fn, [arg.to(kernels) for arg in args], backend, **compile_kwargs)
    assert len(calls) == 1
    return result
