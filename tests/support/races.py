"""Finds races in a launch of Triton's interpreter, which runs its programs in turn and so would hide them."""

import contextlib
from unittest import mock

import numpy as np
from triton.runtime import interpreter


class Race(AssertionError):
    pass


@contextlib.contextmanager
def watching(name, reduces):
    """Around one launch. It raises if a byte is written by one worker and read by another.

    In a kernel of ours a worker is a program, whose reads and writes of one byte also need a barrier between them. In
    one of Inductor's it is an element of the tile or, if the kernel `reduces`, a row.
    """
    builder, ours = interpreter.InterpreterBuilder, name.startswith("fuse_pass")
    reads, writes, barriers = [], [], [0]

    def noting(log, original, place_of_mask):
        def access(self, pointers, *args):
            shape, size = pointers.data.shape, max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            lanes = np.arange(pointers.data.size).reshape(shape) // (shape[-1] if reduces else 1)
            within = np.full(shape, barriers[0]) if ours else lanes
            inside = np.broadcast_to(args[place_of_mask].data, shape).astype(bool)
            addresses = (pointers.data[inside].astype(np.int64)[:, None] + np.arange(size)).ravel()
            program = np.full(len(addresses), np.ravel_multi_index(self.grid_idx, self.grid_dim))
            log.append(np.stack([addresses, program, within[inside].repeat(size)], 1))
            return original(self, pointers, *args)

        return access

    def barrier(_):
        barriers[0] += 1

    load, store = noting(reads, builder.create_masked_load, 0), noting(writes, builder.create_masked_store, 1)
    with mock.patch.multiple(builder, create_masked_load=load, create_masked_store=store, create_barrier=barrier):
        yield
    if reads and writes:
        read, written = np.concatenate(reads), np.concatenate(writes)
        written = written[np.argsort(written[:, 0], kind="stable")]
        writer = written[np.searchsorted(written[:, 0], read[:, 0]).clip(max=len(written) - 1)]
        same_byte, same_program, same_lane_or_phase = (read == writer).T
        if racing := np.sum(same_byte & ~(same_program & (same_lane_or_phase != ours))):
            raise Race(f"{name} has {racing} reads of bytes that it writes at the same time")
