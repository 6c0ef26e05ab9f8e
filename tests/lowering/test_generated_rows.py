"""The CUDA code around and inside the row op, with no GPU."""

import linecache
import math
import re

import pytest
import torch
import torch.nn.functional as F

from benchmarks.models import randn
from benchmarks.subgraphs import SUBGRAPHS, half_split, rms
from fuse_pass import FusedBackend
from tests.support import emulation, offline
from tests.support.calls import add_layer_norm, head_rotation
from tests.support.checking import Trap, check
from tests.support.decoding import decode, into_a_layer, norm
from tests.support.rotary import NORMS, ROTATIONS

AT_THE_FLOOR = [name for name in SUBGRAPHS if name.startswith(("qk_", "gate", "scaled", "zero", "swiglu", "index"))]
CARDS = [80, 89, 90, 100, 103, 120]


def subgraph_build(name, capability):
    with torch.device("meta"):
        work = SUBGRAPHS[name](True)
    code = offline.generated_code(work.fn, work.args, backend="fuse_pass")
    (kernel,) = offline.build(code, capability).values()
    return [launch for launch in offline.launches(code) if "view_as_real" not in launch], kernel.asm["ptx"]


@pytest.mark.many
@pytest.mark.parametrize("name", AT_THE_FLOOR)
def test_a_subgraph_is_one_launch_with_wide_accesses(pretending, name):
    cards = CARDS[1:] if "store" in name else CARDS  # sm80 has no fp8
    launches, ptx = pretending(subgraph_build, name, cards[AT_THE_FLOOR.index(name) % len(cards)])
    assert len(launches) == 1
    assert "decode" in name or re.search(r"st\.global\.v[24]\.b32", ptx)
    assert name == "indexer_k_store_decode" or not re.search(r"(ld|st)\.global\.b16", ptx)
    if name == "scaled_residual":  # the product is rounded before the sum
        assert "mul.rn.f32" in ptx
        assert "fma" not in ptx


def direct_builds():
    ops = [add_layer_norm(1, 1), add_layer_norm(700, 33000), head_rotation(9, 5, 30, 10, halves=False, across=True)]
    return [len(offline.build_direct(op)) for op in ops]


def test_direct_calls_build(pretending):
    assert pretending(direct_builds) == [1, 1, 1]


def early_launches():
    def waits(rows):
        (launch,) = add_layer_norm(rows, 128).plan(132).launches
        built = launch.kernel.warmup(*launch.args[:-1], launch.early, grid=(1,), num_warps=launch.warps)
        before, waiting, _ = built.asm["ptx"].partition("griddepcontrol.wait")
        return bool(waiting) and "ld.global" not in before

    return [waits(16), waits(2**16)]


def test_only_a_small_launch_starts_early_and_it_waits_before_it_reads(pretending):
    assert pretending(early_launches) == [True, False]


def static_cache():
    given = (*(randn(2, 3, heads, 16) for heads in (4, 2, 2)), randn(16), randn(3, 16), randn(3, 16))
    return decode, (*given, randn(2, 2, 9, 16), randn(2, 2, 9, 16), torch.tensor(5))


def layer_of_a_pool():
    def fn(k, w, cos, sin, cache, at):
        into_a_layer(cache, half_split(norm(k, w), cos, sin), at)
        return cache[1].sum(1)

    tables = (randn(3, 1, 16), randn(3, 1, 16))
    return fn, (randn(2, 3, 4, 16), randn(16), *tables, randn(2, 2, 9, 4, 16), torch.tensor([7, -1, 0]))


def evicting():
    """Inductor moves the read of the old keys next to its user, behind the write."""

    def fn(k, w, cos, sin, cache, at):
        old, total = cache[:, at], cache.float().sum(1, keepdim=True)
        cache[:, at] = half_split(norm(k, w), cos, sin)
        return old + cache[:, :3] + total

    tables = (randn(3, 1, 16), randn(3, 1, 16))
    return fn, (randn(2, 3, 4, 16), randn(16), *tables, randn(2, 99, 4, 16), torch.tensor([7, 1, 0]))


def transposed_tables():
    """Inductor computes the tables and the residual, and must be asked to put their lanes together."""

    def fn(x, angles, patches):
        r = patches.mT.abs().floor()
        y = r + angles[:, :1] * x[:, 0].mT.contiguous()
        return ROTATIONS["half_tables"](rms(x), angles.T.floor()[:, None], angles.T.abs().floor()[:, None]), y.sum(
            0
        ) + r.sum(0)

    return fn, (randn(16, 3, 16), 3 * randn(16, 16), 3 * randn(16, 16))


def python_float():
    return lambda x, w, eps: (rms(x, eps) * (1 + w.float())).to(x.dtype), (randn(6, 40), randn(40), 0.5)


def block():
    def fn(r, x, gate, w, cos, sin):
        r = r + gate.tanh() * x
        q = NORMS["across_heads"](F.layer_norm(r, (32,)).view(5, 2, 16).floor(), w, w)
        return r, ROTATIONS["assigned"](q, cos, sin)

    return fn, (randn(5, 32), randn(5, 32), randn(32), randn(2, 16), randn(5, 1, 16), randn(5, 1, 16))


def projections():
    """q, k and the sum take the memory of their projections. v's is still needed."""

    def fn(x, mix, w, cos, sin):
        q, k, v, branch = (x @ each for each in mix)
        q, k, turned = (half_split(norm(y.view(70, 2, 16), w), cos, sin).transpose(0, 1) for y in (q, k, v))
        return q, k, turned, v @ mix[0], x + w.repeat(2) * branch

    return fn, (randn(70, 32), randn(4, 32, 32) / 4, randn(16), randn(70, 1, 16), randn(70, 1, 16))


def gathered_afterwards():
    """Inductor describes the op in a comment on its own kernel."""

    def fn(r, x, mix, at):
        r = r + x @ mix
        return [y.view(-1, 32)[at.sort().values] @ mix for y in (r, rms(r).to(r.dtype))]

    return fn, (randn(1, 20, 32), randn(1, 20, 32), randn(32, 32), torch.arange(20) % 7)


def test_a_program_is_one_line_in_inductors_comments(pretending):
    assert re.search(r"^#.*fuse_pass\.rows.*y0\[.*kwargs", pretending(forced_code, gathered_afterwards, False), re.M)


def test_a_result_takes_the_memory_of_a_product_that_is_not_needed_again(pretending):
    code = pretending(forced_code, projections, False)
    assert code.count("empty_strided_cuda((70, 2, 16)") == 1


def seeded(case):
    torch.manual_seed(0)
    return case()


def forced_code(case, dynamic):
    code = offline.generated_code(*seeded(case), backend=FusedBackend(force=True), dynamic=dynamic)
    assert offline.build(code)
    return code


@pytest.mark.parametrize("case", [static_cache, layer_of_a_pool])
def test_a_cache_is_written_where_it_is(pretending, case):
    launches = offline.launches(pretending(forced_code, case, False))
    assert launches[0] == "fuse_pass_qk_norm_rope"
    assert len(launches) == 1 + (case is layer_of_a_pool)  # which also takes a sum


def test_reads_of_the_old_contents_stay_in_front_of_a_write(pretending):
    code = pretending(forced_code, evicting, False)
    allocated = [math.prod(eval(shape)) for shape in re.findall(r"empty_strided_cuda\((\(.*?\))", code)]
    assert max(allocated) == 2 * 3 * 4 * 16


@pytest.mark.many
@pytest.mark.parametrize(
    ("case", "dynamic"),
    [(static_cache, False), (static_cache, True), (layer_of_a_pool, False), (transposed_tables, False)]
    + [(python_float, True), (block, False), (projections, False), (evicting, False)],
)
@pytest.mark.once
def test_generated_code_gives_eagers_values(pretending, kernels, case, dynamic):
    fn, args = seeded(case)
    if kernels == "cuda":
        backend, args = FusedBackend(force=True), tuple(a.cuda() if torch.is_tensor(a) else a for a in args)
    else:
        backend = emulation.backend_running(pretending(forced_code, case, dynamic))
    check(Trap(fn, [args], compile_kwargs={"dynamic": dynamic}), backend)


def launches_around_a_cleared_linecache(name):
    work, found = SUBGRAPHS[name](False), []
    for _ in range(2):
        code = offline.generated_code(work.fn, work.args, backend="fuse_pass", options={"fuse_pass.force": True})
        found.append(offline.launches(code))
        linecache.clearcache()
    return found


@pytest.mark.parametrize(("name", "kernel"), [("swiglu7", "swiglu"), ("group_norm_unet_nhwc", "group_norm_resident")])
def test_a_kernel_compiles_again_after_linecache_is_cleared(pretending, name, kernel):
    assert pretending(launches_around_a_cleared_linecache, name) == [[f"fuse_pass_{kernel}"]] * 2
