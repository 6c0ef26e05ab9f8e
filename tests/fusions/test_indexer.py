"""The keys of a sparse-attention indexer: norm, rotation, fp8 and the store into a cache."""

import copy
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

import fuse_pass
from benchmarks.models import randn
from benchmarks.subgraphs import SUBGRAPHS, half_split
from fuse_pass.options import Options
from tests.support import emulation, offline, serving
from tests.support.graphs import rewriting, rewritten
from tests.support.rows import assert_same_bytes, both_ways, fused, only_kernels, stored
from tests.support.serving import FP8, NORMS, PAIRINGS, QUANTISERS, SLOTS, STORES, U8, WIDTH, indexer, key_arguments

WHOLE = "forced: norm + rotation + fp8 + cache write"


def assert_one_op(result, reason=WHOLE):
    assert [(site.family, site.reason) for site in result.report.sites] == [("indexer_k", reason)]
    assert [call for call in result.work if call not in ("copy_", "lift_fresh_copy")] == ["indexer_k"]


def test_the_rewritten_graph(kernels):
    assert_expected_inline(
        stored(*indexer("byte_indices", "by_reciprocal"), kernels).text,
        """\
t0 = indexer_k(in1, in2, in3, in4, in5, in6) into [in0]:
    for h in rows(6):
        t0 = x0[h, 2 * j8]
        t1 = x0[h, 2 * j8 + 1]
        t2 = x0[h, j16 + 16]
        t3 = (sum(t0, j8) + sum(t1, j8) + sum(t2, j16)) / 32.0
        t4 = t0 - t3
        t5 = t1 - t3
        t6 = t2 - t3
        t7 = rsqrt((sum(t4 * t4, j8) + sum(t5 * t5, j8) + sum(t6 * t6, j16)) / 32.0 + 1e-06)
        t8 = fma(t4 * t7, x1[2 * j8], x2[2 * j8])
        t9 = x4[wrap(x3[h], 11), j8]
        t10 = fma(t5 * t7, x1[2 * j8 + 1], x2[2 * j8 + 1])
        t11 = x4[wrap(x3[h], 11), j8 + 8]
        t12 = bf16(t8 * t9 - t10 * t11)
        t13 = bf16(t8 * t11 + t10 * t9)
        t14 = bf16(fma(t6 * t7, x1[j16 + 16], x2[j16 + 16]))
        t15 = max(max(max(amax(abs(t12), j8), amax(abs(t13), j8)), amax(abs(t14), j16)), 0.0001) * 0.002232142857142857
        t16 = 1.0 / t15
        y0[wrap(quotient(x5[h], 8), 5), 32 * remainder(x5[h], 8) + 2 * j8] = byte(e4m3(min(max(t12 * t16, -448.0), 448.0)), 0)
        y0[wrap(quotient(x5[h], 8), 5), 32 * remainder(x5[h], 8) + 2 * j8 + 1] = byte(e4m3(min(max(t13 * t16, -448.0), 448.0)), 0)
        y0[wrap(quotient(x5[h], 8), 5), 32 * remainder(x5[h], 8) + j16 + 16] = byte(e4m3(min(max(t14 * t16, -448.0), 448.0)), 0)
        y0[wrap(quotient(x5[h], 8), 5), 4 * remainder(x5[h], 8) + j4 + 256] = byte(fp32(t15), j4)
t1 = copy_(in0, t0.1)
return """,
    )


@pytest.mark.many
@pytest.mark.parametrize("store", STORES)
def test_each_store(store, kernels):
    assert_one_op(stored(*indexer(store), kernels))


@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_each_quantiser(quantiser, kernels):
    assert_one_op(stored(*indexer("assigned", quantiser), kernels))


@pytest.mark.many
@pytest.mark.parametrize("seed", range(10))
def test_the_parts_compose(seed, kernels):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    assert_one_op(stored(*indexer(*(choose(list(part)) for part in (STORES, QUANTISERS, NORMS, PAIRINGS))), kernels))


@pytest.mark.slow
@pytest.mark.parametrize("store", ["byte_indices", "flat_scatter", "retyped", "assigned", "record_fields"])
def test_any_number_of_tokens(store, kernels):
    fn, args = indexer(store)
    args = [arg.to(kernels) for arg in args]
    backend, result = rewriting()
    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    for turn, tokens in enumerate((6, 3)):
        got = [arg[:tokens].clone() if place in (0, 4, 5) else arg.clone() for place, arg in enumerate(args)]
        want = copy.deepcopy(got)
        for place in (0, 4, 5):
            torch._dynamo.mark_dynamic(got[place], 0)
        with both_ways(), torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            compiled(*got)
        fn(*want)
        torch.testing.assert_close(got, want)
    assert_one_op(result)


@pytest.mark.parametrize("store", ["byte_indices", "unflattened", "assigned", "through_views"])
def test_a_negative_slot_counts_from_the_end(store, kernels):
    assert_one_op(stored(*indexer(store, slots=[-1, 3, -40, -9]), kernels))


@pytest.mark.slow
@pytest.mark.parametrize("store", ["byte_indices", "retyped", "unflattened"])
def test_a_page_of_symbolic_width(store, kernels):
    assert_one_op(stored(*indexer(store), kernels, dynamic=True))


def test_keys_and_scales_as_two_views_of_one_page(kernels):
    def store(values, scales, slots, keys, their_scales):
        keys[slots // 8, slots % 8], their_scales[slots // 8, slots % 8] = values.view(U8), scales.view(U8)

    def fn(*args):
        store(*quantised(*args), *args[5:])

    *args, cache = (arg.to(kernels) for arg in indexer("retyped")[1])
    views = (cache[:, : 8 * WIDTH].view(-1, 8, WIDTH), cache[:, 8 * WIDTH :].view(-1, 8, 4))
    assert_one_op(stored(fn, (*args, *views), kernels))


@pytest.mark.parametrize(
    ("slots", "left"),
    [
        (lambda at, table: table[at % 2, at // 16] * 8 + at % 8, set()),
        (lambda at, table: table[0].gather(0, at // 16) * 8 + at % 8, set()),
        (lambda at, table: torch.cat([at[3:], at[:3]]), {"cat"}),
        (lambda at, table: (at[:, None] > at).sum(1), {"gt", "sum"}),
        (lambda at, table: ((at.int() * 1000000007) % 37).long(), {"mul", "remainder"}),  # it overflows
    ],
)
def test_slots_that_are_computed(slots, left, kernels):
    fn, (*args, _, cache, scales) = indexer("assigned")
    given = (*args, torch.tensor([9, 0, 39, 18, 20, 37]), torch.tensor([[4, 0, 2], [1, 3, 0]]), cache, scales)
    result = stored(lambda *args: fn(*args[:5], slots(*args[5:7]), *args[7:]), given, kernels)
    assert set(result.work) - {"indexer_k", "copy_", "convert_element_type"} == left


def test_special_values(kernels):
    fn, (projected, weight, bias, *others) = indexer("assigned", "floor_on_the_scale", "rms_norm")
    projected[0], projected[1, 3], projected[2, 20], projected[3, 17] = 0.0, torch.nan, torch.inf, -0.0
    got = [arg.to(kernels) for arg in (projected, weight, bias, *others)]
    want = copy.deepcopy(got)
    with only_kernels():  # the sign of a NaN is open, so bytes cannot be compared
        torch.compile(fn, backend=rewriting()[0], fullgraph=True)(*got)
    fn(*want)
    for given in (got, want):
        given[-2] = given[-2].view(FP8).float()
    torch.testing.assert_close(got[-2:], want[-2:], equal_nan=True)
    assert got[-2][SLOTS[3], 17].signbit() == want[-2][SLOTS[3], 17].signbit()


def only_keys(*args):
    return [serving.keys("layer_norm", "halves", *args[:5])]


def quantised(*args):
    return serving.divided(only_keys(*args)[0].float())


def unquantised_store(*args):
    args[6][args[5]] = serving.keys("rms_norm", "neighbours", *args[:5])


def keys_kept_too(*args):
    (k,) = only_keys(*args)
    args[6][args[5]] = k
    return k, *serving.divided(k.float())


@pytest.mark.parametrize(
    ("fn", "steps"),
    [(only_keys, ""), (quantised, " + fp8"), (unquantised_store, " + cache write")]
    + [(keys_kept_too, " + fp8 + cache write")],
)
def test_each_prefix_of_the_chain(fn, steps, kernels):
    result = stored(fn, (*key_arguments(), torch.tensor(SLOTS), randn(40, WIDTH)), kernels)
    assert [(site.family, site.reason) for site in result.report.sites] == [
        ("indexer_k", f"forced: norm + rotation{steps}")
    ]
    assert set(result.work) <= {"indexer_k", "empty_strided", "copy_"}


@pytest.mark.parametrize("trailing", [False, True])
def test_as_transformers_writes_it_with_a_dense_cache(trailing, kernels):
    def fn(k, w, b, cos, sin, cache, at):
        first, second = F.layer_norm(k, (WIDTH,), w, b).unsqueeze(2).split([16, 16], -1)
        parts = [first, half_split(second, cos, sin)] if trailing else [half_split(first, cos, sin), second]
        cache.index_copy_(1, at, torch.cat(parts, -1).squeeze(2))
        return ()

    args = (randn(2, 3, WIDTH), randn(WIDTH), randn(WIDTH), randn(2, 3, 1, 16), randn(2, 3, 1, 16), randn(2, 9, WIDTH))
    result = fused(fn, *args, torch.tensor([4, 5, 6]), kernels=kernels)
    assert_one_op(result, "forced: norm + rotation + cache write")


# Near misses: the store stays with Inductor, or is part of the op, and the bytes are eager's either way.


def accumulates(values, scales, slots, cache, scale_cache):
    scale_cache.index_put_((slots,), scales[:, 0], accumulate=True)


def by_mask(values, scales, slots, cache, scale_cache):
    cache[slots] = torch.where(slots[:, None] > 8, values.view(U8), cache[slots])


def reads_in_between(values, scales, slots, cache, scale_cache):
    cache[slots] = values.view(U8)
    seen = cache.sum(1)
    cache[slots, :4] = scales.view(U8)
    return [seen]


def overlaps(values, scales, slots, cache, scale_cache):
    cache[slots] = values.view(U8)
    cache[slots, :4] = scales.view(U8)


def slots_from_the_scales(values, scales, slots, cache, scale_cache):
    cache[slots.gather(0, scales[:, 0].argsort())] = values.view(U8)


def converts_the_numbers(values, scales, slots, cache, scale_cache):
    cache[slots] = values.float().abs().clamp(max=255).to(U8)


@pytest.mark.parametrize(
    ("store", "left"),
    [(accumulates, "index_put"), (by_mask, "where"), (reads_in_between, "index_put"), (overlaps, "index_put")]
    + [(slots_from_the_scales, "index_put"), (converts_the_numbers, "index_put")],
)
def test_stores_that_must_stay(store, left, monkeypatch):
    monkeypatch.setitem(STORES, "other", (store, serving.two_tensors))
    backend, result = rewriting()
    assert_same_bytes(*indexer("other"), backend)
    assert left in result.work
    assert result.report.fused == {"indexer_k": 1}


@pytest.mark.parametrize(
    ("quantise", "left"),
    [
        (lambda k: [(k / k.abs().amax(0)).to(FP8)], "amax"),
        (lambda k: [(k / k.abs().max()).to(FP8)], "div"),
        (lambda k: [(k / serving.largest(k)).to(torch.float8_e5m2)], "convert_element_type"),
        (lambda k: [(99 * k / serving.largest(k) + 128).round().to(U8)], "convert_element_type"),
    ],
)
def test_quantisers_that_must_stay(quantise, left):
    backend, result = rewriting()
    assert_same_bytes(lambda *args: quantise(only_keys(*args)[0].float()), key_arguments(), backend)
    assert left in result.work


# The cache in generated code


def everywhere(store):
    """With a quantiser that has the same bits on a CPU, which divides by a number where a GPU multiplies."""
    return indexer(store, "by_reciprocal")


class Layer(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.fn, (_, *weights, _, _, cache) = everywhere(store)
        for name, tensor in zip(("weight", "bias", "table", "cache"), (*weights, cache), strict=True):
            self.register_buffer(name, tensor)

    def forward(self, projected, positions, slots):
        self.fn(projected, self.weight, self.bias, self.table, positions, slots, self.cache)


def in_a_buffer():
    projected, *_, positions = key_arguments()
    return Layer("unflattened"), (projected, positions, torch.tensor(SLOTS))


def in_a_pool(layers=(1,)):
    fn, (*args, cache) = everywhere("unflattened")

    def pooled(*args):
        for layer in layers:
            fn(args[0][:, 8 * layer :], *args[1:-1], args[-1][layer])

    return pooled, (*args, serving.noise(3, *cache.shape))


def between_reads():
    fn, args = everywhere("retyped")

    def read(*args):
        before = args[-1][:, 0].clone()
        fn(*args)
        return before, args[-1][:, 0].clone()

    return read, args


def scales_before_and_after():
    """Under torch 2.11, Inductor does not know a view in another dtype for the cache."""
    fn, args = everywhere("retyped")

    def scales(slots, cache):
        return cache[:, 8 * WIDTH :].view(torch.float32)[slots // 8, slots % 8]

    def change(*args):
        before = scales(*args[-2:])
        fn(*args)
        return [scales(*args[-2:]) - before]

    return change, args


def test_a_read_in_another_dtype_stays_in_front_of_the_store(device):
    assert_same_bytes(*scales_before_and_after(), fuse_pass.FusedBackend(force=True))


CASES = {name: lambda name=name: everywhere(name) for name in STORES} | {
    "buffer": in_a_buffer,
    "pool": in_a_pool,
    "two_layers": lambda: in_a_pool((1, 2)),
    "between_reads": between_reads,
}


def code_of(case, dynamic=False, force=False):
    torch.manual_seed(0)
    code = offline.generated_code(*CASES[case](), backend=fuse_pass.FusedBackend(force=force), dynamic=dynamic)
    assert offline.build(code)
    return code


@pytest.mark.many
@pytest.mark.parametrize(("case", "dynamic"), [*((case, False) for case in CASES), ("buffer", True)])
def test_the_cache_is_never_copied(pretending, case, dynamic):
    code = pretending(code_of, case, dynamic)
    launches, call = offline.launches(code), code[code.index("def call(") :]
    assert launches.count("fuse_pass_indexer_k") == 1 + (case == "two_layers")
    assert len(launches) == {"two_layers": 2, "between_reads": 3}.get(case, 1)
    assert call.count("empty_strided_cuda(") == 2 * (case == "between_reads")


@pytest.mark.parametrize("case", ["byte_indices", "joined_record", "two_layers", "between_reads"])
def test_generated_code_leaves_eagers_bytes(pretending, kernels, case):
    torch.manual_seed(0)
    fn, args = CASES[case]()
    backend = fuse_pass.fused_backend if kernels == "cuda" else emulation.backend_running(pretending(code_of, case))
    assert_same_bytes(fn, [arg.to(kernels) for arg in args], backend)


def test_a_card_with_no_fp8_leaves_the_quantiser(card_of):
    card_of((8, 0))
    fn, args = indexer("assigned")
    (site,) = rewritten(fn, *args, options=Options(), fake_gpu=True).report.sites
    assert site.outcome == "left"
    assert "compute capability 8.0 has no fp8 conversion" in site.reason
    assert rewritten(only_keys, *args, options=Options(), fake_gpu=True).report.fused == {"indexer_k": 1}


def test_a_slot_out_of_range_raises_as_in_eager():
    fn, args = indexer("assigned", slots=[3, 40])
    with pytest.raises(IndexError):
        torch.compile(fn, backend=rewriting()[0])(*args)


def test_a_slot_out_of_range_writes_nowhere(kernel_device):
    """The kernel's assertion is off outside Inductor's code, which shows what happens until it fires."""
    fn, (*args, cache) = indexer("byte_indices", slots=[40, -41, 2**40])
    pool, (backend, _) = serving.noise(3, *cache.shape), rewriting()
    before = pool.clone()
    with only_kernels(), torch.device("cpu"):
        torch.compile(fn, backend=backend)(*args, pool[1])
    assert torch.equal(pool, before)


OUT_OF_RANGE = """
import torch, fuse_pass
from tests.support.serving import indexer
fn, args = indexer("byte_indices", slots=[3, 40])
with fuse_pass.record() as report:
    compiled = torch.compile(fn, backend=fuse_pass.fused_backend)
    compiled(*(arg.cuda() for arg in indexer("byte_indices", slots=[3, 39])[1]))
print(report, flush=True)
compiled(*(arg.cuda() for arg in args))
torch.cuda.synchronize()
"""


@pytest.mark.gpu
def test_a_slot_out_of_range_fails_as_in_inductor():
    done = subprocess.run([sys.executable, "-c", OUT_OF_RANGE], capture_output=True, text=True, check=False)
    assert "indexer_k: 1 of 1 sites fused" in done.stdout
    assert "index out of bounds" in done.stderr
    assert done.returncode


@pytest.mark.gpu
def test_a_cache_of_over_4_gib_takes_no_memory_and_has_eagers_bytes():
    with torch.device("cuda"):
        work = SUBGRAPHS["indexer_k_store"](True)
        *args, _, _ = work.args
        got, want = (torch.zeros(2**19 + 2**16, 64 * 132, dtype=U8) for _ in range(2))
        slots = len(got) * 64 - 1 - 571 * torch.randperm(len(args[0]))
    compiled = torch.compile(work.fn, backend=fuse_pass.fused_backend)
    compiled(*args, got, slots)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(*args, got, slots)
    assert torch.cuda.max_memory_allocated() == before
    work.fn(*args, want, slots)
    differing = sum((a != b).sum() for a, b in zip(got.split(2**14), want.split(2**14), strict=True))
    assert got.numel() > 2**32
    assert differing <= 1e-4 * 132 * len(slots)
