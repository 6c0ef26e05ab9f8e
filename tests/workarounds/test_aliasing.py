"""A store of ours beside other uses of the memory that it writes. `test_fuzz_generated.py` mixes these at random."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from benchmarks.subgraphs import half_split, rms
from fuse_kernels._torch import write_order
from fuse_pass import FusedBackend, record
from fuse_pass.options import Options
from fuse_pass.verify.sites import VerificationError
from fuse_patterns.region import region
from tests.support import emulation, offline
from tests.support.checking import Trap, check
from tests.support.generated import check_generated, code_of, seeded
from tests.support.graphs import rewritten
from tests.support.races import Race

SLOTS, MOVED = 96, 80
READS = {
    "flat": lambda cache, source: cache.view(-1, 8, 32)[source],
    "slice": lambda cache, source: cache.flatten(0, 1)[-MOVED:],
    "unfold": lambda cache, source: cache.flatten(0, 1).unfold(0, MOVED, 1)[3].movedim(-1, 0),
    "dtype": lambda cache, source: cache.view(torch.int32).flatten(0, 1)[source].view(cache.dtype),
    "dropped_copy": lambda cache, source: cache.flatten(0, 1).clone()[source],
}
AFTERWARDS = {
    "roll": lambda keys: keys.copy_(keys.roll(1, 1)),
    "flip": lambda keys: keys.copy_(keys.flip(1)),
    "shift": lambda keys: keys[:, :-4].copy_(keys[:, 4:].clone()),
    "add_flipped": lambda keys: keys.add_(keys.flip(1)),
    "transpose": lambda keys: keys[:, :32].copy_(keys[:, :32].transpose(1, 3).clone()),
    "transpose_whole": lambda keys: keys.view(32, 10, 32).copy_(keys.view(32, 10, 32).transpose(0, 2).clone()),
    "complex": lambda keys: keys.copy_(
        torch.view_as_real(torch.view_as_complex(keys.unflatten(-1, (-1, 2)))).flatten(-2).roll(1, 1)
    ),
    "custom_op": lambda keys: shift_into(keys, keys.clone()),
    "integers_then_scatter": lambda keys: (
        keys.view(torch.int32)[:, 1:].copy_(keys.view(torch.int32)[:, :-1].clone()),
        keys.view(-1, 8, 32).index_copy_(0, torch.arange(2, device=keys.device), keys[0, 7:9] * 2),
    ),
}
COPIES = {
    "clone": torch.clone,
    "repeat": lambda keys: keys.repeat(1, 1, 1, 1),
    "power": lambda keys: keys**1,
    "ones": lambda keys: keys * torch.ones_like(keys),
    "part": lambda keys: keys[0].clone(),
}


@torch.library.custom_op("fuse_pass_tests::shift_into", mutates_args=["target"])
def shift_into(target: torch.Tensor, source: torch.Tensor) -> None:
    for slot in range(1, target.shape[1]):
        target[:, slot] = source[:, slot - 1]


def context_shift(read, slots=SLOTS):
    def fn(cache, cos, sin, source, target):
        cache.view(-1, 8, 32)[target] = half_split(READS[read](cache, source), cos, sin)

    moved = MOVED if slots == SLOTS else slots - 16
    picks = (torch.randperm(slots)[:moved].clone() for _ in range(2))
    return fn, (torch.randn(slots // 16, 16, 8, 32), torch.randn(moved, 1, 32), torch.randn(moved, 1, 32), *picks)


def store_then(step, slots=40):
    def fn(k, cos, sin, keys):
        keys[:, -4:] = half_split(rms(k), cos, sin)
        AFTERWARDS[step](keys)

    return fn, (torch.randn(1, 4, 8, 32), torch.randn(4, 1, 32), torch.randn(4, 1, 32), torch.randn(1, slots, 8, 32))


def snapshot(copy="clone"):
    """Inductor would drop the copy and return the cache itself."""

    def fn(k, cos, sin, slots, keys):
        keys[:, slots] = half_split(rms(k), cos, sin)
        return COPIES[copy](keys)

    k, cos, sin, keys = store_then("roll")[1]
    return fn, (k, cos, sin, torch.tensor([5, 1, 9, 2]), keys)


def test_a_site_that_reads_the_cache_leaves_the_store_to_inductor():
    fn, args = context_shift("flat")
    assert_expected_inline(
        " ".join(rewritten(fn, *args, options=Options(force=True)).work), """qk_norm_rope index_put copy_"""
    )


@pytest.mark.many
@pytest.mark.parametrize("read", READS)
def test_a_cache_that_is_read_through_a_view(read, kernels, pretending):
    check_generated(kernels, pretending, context_shift, read, force=True)


@pytest.mark.many
@pytest.mark.parametrize("step", AFTERWARDS)
def test_a_cache_that_is_moved_behind_the_store(step, kernels, pretending):
    check_generated(kernels, pretending, store_then, step)


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_of_the_cache_stays_a_copy(copy, kernels, pretending):
    check_generated(kernels, pretending, snapshot, copy)


@pytest.mark.parametrize("training", [False, True])
def test_a_store_is_left_in_a_graph_with_gradients(training):
    store, args = snapshot()
    backend = FusedBackend(force=True)
    compiled = torch.compile(lambda weight, *args: (store(*args), weight.sin()), backend=backend)
    with record() as report, torch.enable_grad():
        compiled(torch.randn(4, requires_grad=training), *args)
    (site,) = report.sites
    assert (site.outcome, "writes in place" in site.reason) == (("left", True) if training else ("fused", False))


def read_as_complex():
    def fn(k, cos, sin, slots, keys):
        keys[:, slots] = half_split(rms(k), cos, sin)
        return AFTERWARDS["complex"](keys).roll(1, 1) * 2

    return fn, snapshot()[1]


def test_a_read_through_a_complex_view_comes_before_the_next_write(kernels, pretending):
    check_generated(kernels, pretending, read_as_complex)


def swap():
    def fn(k, cos, sin, keys, values):
        keys[:, -4:] = half_split(rms(k), cos, sin)
        torch._foreach_copy_([keys, values], [values.clone(), keys.clone()])

    args = store_then("roll")[1]
    return fn, (*args, torch.randn_like(args[-1]))


def test_a_swap_as_a_list_goes_through_temporaries(pretending):
    """The emulation cannot run such a kernel. The caches are its only tensors that exist in front of the graph."""
    code = pretending(code_of, swap)
    assert code[code.index("def call(") :].count("empty_strided_cuda(") == 2


@pytest.mark.gpu
def test_two_caches_are_swapped_as_a_list():
    fn, args = seeded(swap)
    check(Trap(fn, [tuple(arg.cuda() for arg in args)]), "fuse_pass")


@pytest.mark.gpu
@pytest.mark.parametrize(("build", "kind"), [(context_shift, "flat"), (store_then, "roll"), (store_then, "flip")])
def test_a_cache_that_is_larger_than_one_wave_of_programs(build, kind):
    fn, args = build(kind, 65536)
    check(Trap(fn, [tuple(arg.cuda() for arg in args)]), "fuse_pass")


@contextlib.contextmanager
def with_faults():
    """Hazards are judged by nodes and not by memory, and Inductor orders the writes as it does without us."""
    with (
        mock.patch.object(region, "may_share_memory_with", lambda node: node),
        mock.patch.object(write_order, "is_ours", lambda _: False),
    ):
        yield


def faulty_code(build, kind):
    with with_faults():
        return code_of(build, [kind])


FAULTS = [(context_shift, "flat"), (store_then, "roll")]
EXPOSED = pytest.mark.parametrize(("build", "kind"), FAULTS if torch.__version__ < "2.12" else FAULTS[:1])


@EXPOSED
@pytest.mark.parametrize("kernels", ["interpreter"], indirect=True)
def test_the_emulation_finds_a_fault_that_is_put_back(build, kind, kernels, pretending):
    fn, args = seeded(build, kind)
    with pytest.raises(Race):
        check(Trap(fn, [args]), emulation.backend_running(pretending(faulty_code, build, kind)))


@EXPOSED
def test_verify_finds_a_fault_that_is_put_back(build, kind, kernels, pretending, monkeypatch):
    """With no GPU, the graph that has no checks is the emulated one, whose programs run in turn."""
    fn, args = seeded(build, kind, *[65536] * (kernels == "cuda"))
    if kernels == "cpu":
        monkeypatch.setattr(emulation.races, "watching", lambda *_, **__: contextlib.nullcontext())
        unchecked = emulation.backend_running(pretending(faulty_code, build, kind))()
        compilations = iter([lambda module: module.forward, lambda _: unchecked])
        monkeypatch.setattr("fuse_pass.backend.Inductor.with_table", lambda _, module, *__: next(compilations)(module))
    compiled = torch.compile(fn, backend=FusedBackend(force=True, verify=True))
    with with_faults(), pytest.raises(VerificationError, match=r"in the whole graph, the input \w+ differs"):
        for _ in range(20 if kernels == "cuda" else 1):  # a race may go right
            compiled(*(arg.to(kernels) for arg in args))


def test_a_store_with_no_hazard_stays_in_the_kernel(pretending):
    assert offline.launches(pretending(code_of, snapshot))[0] == "fuse_pass_qk_norm_rope"


def two_copies(copy):
    def fn(k, cos, sin):
        turned = half_split(rms(k), cos, sin)
        return COPIES[copy](turned), COPIES[copy](turned)

    return fn, store_then("roll")[1][:3]


@pytest.mark.many
@pytest.mark.parametrize("copy", ["repeat", "power", "ones", "clone"])
def test_two_copies_of_one_value_are_two_tensors(copy, kernels, pretending):
    check_generated(kernels, pretending, two_copies, copy, force=True)


def views_of_a_copy():
    def fn(k, cos, sin):
        turned = half_split(rms(k), cos, sin)
        copy = turned.clone()
        return turned, copy[0], copy[:1], *copy.chunk(2, -1)

    return fn, store_then("roll")[1][:3]


def test_views_of_one_copy_still_share_its_memory(kernels, pretending):
    check_generated(kernels, pretending, views_of_a_copy, force=True)


def test_graphs_that_differ_only_in_a_dropped_copy_are_cached_apart():
    def halves(copy):
        def fn(k, cos, sin):
            turned = half_split(rms(k), cos, sin)
            return turned[0, 0], copy(turned)[0, 1]

        return fn

    for copy in (lambda turned: turned, torch.clone):
        check(Trap(halves(copy), [store_then("roll")[1][:3]]), FusedBackend(force=True))


def snapshot_then_write():
    def fn(k, cos, sin, slots, keys):
        keys[:, :4] = half_split(rms(k), cos, sin)
        kept = keys.clone()
        keys.scatter_(1, slots[:, None, None].expand(k.shape), keys.flip(1)[:, :4].clone())
        return kept

    return fn, snapshot()[1]


def test_a_returned_copy_misses_a_later_write(kernels, pretending):
    check_generated(kernels, pretending, snapshot_then_write, force=True)


def test_a_state_is_reset_after_it_is_read_in_cpu_kernels():
    def fn(x, w, b, earlier, pool):
        state = pool.unbind(0)[1]
        hidden = F.conv2d(torch.cat([state, x], 2), w, b, padding=(0, 1))
        state.zero_()
        padded = torch.cat([earlier, F.silu(F.group_norm(hidden, 2, b, b))], 2)
        return F.conv2d(padded, w, b, padding=(0, 1)), padded.clone()

    shapes = (2, 8, 2, 4), (8, 8, 3, 3), (8,), (2, 8, 2, 4), (2, 2, 8, 2, 4)
    check(Trap(fn, [tuple(map(torch.randn, shapes))]), FusedBackend(force=True))
