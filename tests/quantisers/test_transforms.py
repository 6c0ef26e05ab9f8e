"""An indexer as its authors write it: a Hadamard transform in front of the quantiser, and a cache for each sample."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from benchmarks.models import randn
from benchmarks.row_shapes import ROW_SHAPES, butterflies, hadamard_matrix
from benchmarks.subgraphs import F32
from fuse_kernels.codegen import tiling
from fuse_kernels.ops.rowwise import Rows
from fuse_pass.options import Options
from tests.support import emulation, offline
from tests.support.generated import code_of, seeded
from tests.support.graphs import rewriting, rewritten
from tests.support.rows import assert_same_bytes, both_ways, stored
from tests.support.serving import FP8, as_on_a_cpu, by_reciprocal, power_of_two
from tests.support.transforms import batched_indexer

WHOLE = "norm + rotation + transform + fp8 + cache write"


def assert_one_op(result, absorbed=WHOLE):
    assert [(site.family, site.absorbed) for site in result.report.sites] == [("indexer_k", absorbed)]
    assert result.work[-3:] == ["indexer_k", "copy_", "copy_"]


def test_a_product_with_a_matrix(kernels):
    assert_expected_inline(
        as_on_a_cpu(stored(*batched_indexer("linear"), kernels).text),
        """\
t0 = indexer_k(in2, in3, in4, in5, in6, in7) into [in0, in1]:
    for i0, h in rows(2, 5):
        t0 = x0[i0, h, j8]
        t1 = x0[i0, h, j8 + 8]
        t2 = x0[i0, h, j16 + 16]
        t3 = (sum(t0, j8) + sum(t1, j8) + sum(t2, j16)) / 32.0
        t4 = t0 - t3
        t5 = t1 - t3
        t6 = t2 - t3
        t7 = rsqrt((sum(t4 * t4, j8) + sum(t5 * t5, j8) + sum(t6 * t6, j16)) / 32.0 + 1e-05)
        t8 = bf16(fma(t4 * t7, x1[j8], x2[j8]))
        t9 = x3[h, j8]
        t10 = bf16(fma(t5 * t7, x1[j8 + 8], x2[j8 + 8]))
        t11 = x4[h, j8]
        t12 = bf16(element(bf16(matmul(cat(cat(vector(bf16(t8 * t9 - t10 * t11), j8), vector(bf16(t10 * t9 + t8 * t11), j8)), vector(bf16(fma(t6 * t7, x1[j16 + 16], x2[j16 + 16])), j16)), x5[c32, k32])), j32) * 0.3)
        t13 = max(amax(abs(t12), j32), 0.0001) / 448.0
        y0[i0, h + 3, j32] = e4m3(min(max(t12 / t13, -448.0), 448.0))
        y1[i0, h + 3, 0] = t13
t1 = copy_(in0, t0.1)
t2 = copy_(in1, t0.2)
return """,
    )


def test_butterflies_behind_pairs_of_neighbours(kernels):
    assert_expected_inline(
        as_on_a_cpu(stored(*batched_indexer("in_fp32", "neighbours", 16), kernels).text),
        """\
t0 = indexer_k(in2, in3, in4, in5, in6) into [in0, in1]:
    for i0, h in rows(2, 5):
        t0 = x0[i0, h, 2 * j4]
        t1 = x0[i0, h, 2 * j4 + 1]
        t2 = x0[i0, h, j8 + 8]
        t3 = (sum(t0, j4) + sum(t1, j4) + sum(t2, j8)) / 16.0
        t4 = t0 - t3
        t5 = t1 - t3
        t6 = t2 - t3
        t7 = rsqrt((sum(t4 * t4, j4) + sum(t5 * t5, j4) + sum(t6 * t6, j8)) / 16.0 + 1e-05)
        t8 = bf16(fma(t4 * t7, x1[2 * j4], x2[2 * j4]))
        t9 = x3[h, j4]
        t10 = bf16(fma(t5 * t7, x1[2 * j4 + 1], x2[2 * j4 + 1]))
        t11 = x4[h, j4]
        t12 = bf16(element(butterfly(butterfly(butterfly(butterfly(cat(interleave(vector(bf16(t8 * t9 - t10 * t11), j4), vector(bf16(t8 * t11 + t10 * t9), j4)), vector(bf16(fma(t6 * t7, x1[j8 + 8], x2[j8 + 8])), j8)), 1), 2), 4), 8), j16) * 0.25)
        t13 = max(amax(abs(t12), j16), 0.0001) / 448.0
        y0[i0, h + 3, j16] = e4m3(min(max(t12 / t13, -448.0), 448.0))
        y1[i0, h + 3, 0] = t13
t1 = copy_(in0, t0.1)
t2 = copy_(in1, t0.2)
return """,
    )


@pytest.mark.parametrize("name", [None, "einsum", "fp32_matrix", "widest_first", "same_stages", "between_two_buffers"])
@pytest.mark.once
def test_each_transform(name, kernels):
    result = stored(*batched_indexer(name, width=16), kernels)
    assert_one_op(result, WHOLE if name else WHOLE.replace(" + transform", ""))


@pytest.mark.many
@pytest.mark.parametrize(
    ("name", "batch", "tokens", "width"), [("widened", 1, 1, 64), ("matmul", 2, 35, 128), ("stacked", 3, 3, 64)]
)
@pytest.mark.once
def test_large_and_small_tiles_keep_a_row_of_zeros(name, batch, tokens, width, kernels):
    fn, args = batched_indexer(name, width=width, tokens=tokens, batch=batch)
    args[0][0, 0] = args[2][:] = 0
    backend, result = rewriting()
    with both_ways(card=1):
        assert_same_bytes(fn, [arg.to(kernels) for arg in args], backend)
    assert_one_op(result)


@pytest.mark.once
def test_the_large_tile_of_many_butterflies(kernels, monkeypatch):
    monkeypatch.setattr(tiling, "MANY_BUTTERFLIES", 0)
    assert_one_op(stored(*batched_indexer("in_fp32", width=128, tokens=37), kernels))


@pytest.mark.once
def test_symbolic_tokens_and_a_symbolic_first_place(kernels):
    fn, args = batched_indexer("matmul", width=16)
    backend, result = rewriting()
    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    for turn, (tokens, start) in enumerate([(5, 3), (4, 2), (3, 7)]):
        given = [args[0][:, :tokens], *args[1:3], args[3][:tokens], args[4][:tokens], *args[5:]]
        got, want = ([arg.to(kernels).clone() for arg in given] for _ in range(2))
        with both_ways(), torch.compiler.set_stance("fail_on_recompile" if turn == 2 else "default"):
            compiled(*got, start)
        fn(*want, start)
        torch.testing.assert_close([each.float() for each in got], [each.float() for each in want])
    assert [site.absorbed for site in result.report.sites] == [WHOLE] * 2


@pytest.mark.once
def test_queries_and_keys_with_a_complex_rotation_and_a_read_of_the_cache(kernels):
    def turned(x, turn):
        pairs = x[..., :16].unflatten(-1, (2, -1)).mT.contiguous().float()
        y = torch.view_as_real(torch.view_as_complex(pairs) * turn[:, None]).flatten(3)
        return torch.cat([torch.cat([y[..., 0::2], y[..., 1::2]], -1).to(x.dtype), x[..., 16:]], -1)

    def fn(q, k, weight, turn, matrix, keys, scales):
        k = turned(F.layer_norm(k.float(), (32,), weight).to(k.dtype).unsqueeze(2), turn).squeeze(2)
        keys[:2, 4:7], scales[:2, 4:7] = power_of_two((k @ matrix).float())
        return *power_of_two((turned(q, turn) @ matrix).float()), keys[:2, :7].contiguous()

    given = randn(2, 3, 4, 32), randn(2, 3, 32), randn(32, dtype=F32), torch.polar(torch.ones(3, 8), torch.randn(3, 8))
    caches = torch.zeros(3, 9, 32, dtype=FP8), torch.zeros(3, 9, 1)
    backend, result = rewriting()
    with both_ways():
        assert_same_bytes(fn, [arg.to(kernels) for arg in (*given, hadamard_matrix(32), *caches)], backend)
    assert [site.absorbed for site in result.report.sites] == [
        "norm + complex rotation + transform + fp8 + cache write",
        "complex rotation + transform + fp8",
    ]


def one_difference_reversed(x, _):
    low, high = butterflies(x).chunk(2, -1)
    return torch.cat([low + high, high - low], -1)


NEAR_MISSES = {
    "tokens_are_mixed": lambda x, matrix: matrix[:5, :5] @ x,
    "a_matrix_for_each_sample": lambda x, matrix: x @ torch.stack([matrix, matrix.T]),
    "matrix_from_the_keys": lambda x, matrix: x @ (matrix * x[0, 0]),
    "lanes_are_reordered": lambda x, matrix: (x @ matrix).flip(-1),
    "difference_reversed": one_difference_reversed,
}


@pytest.mark.many
@pytest.mark.parametrize("name", NEAR_MISSES)
@pytest.mark.once
def test_what_is_no_transform_stays(name):
    backend, result = rewriting()
    assert_same_bytes(*batched_indexer(NEAR_MISSES[name], width=16), backend)
    assert "rotation" in result.report.sites[0].absorbed
    assert not any("transform" in site.absorbed for site in result.report.sites)


@pytest.mark.once
def test_exact_mode_leaves_the_product_to_the_library():
    fn, args = batched_indexer("matmul")
    result = rewritten(fn, *args, options=Options(force=True, exact=True), fake_gpu=True)
    assert "mm" in result.work
    assert [site.absorbed for site in result.report.sites if site.family == "indexer_k"] == ["norm + rotation"]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("element(butterfly(vector(x0[h, j32], j32), 32), j32)", "butterfly"),
        ("element(cat(vector(x0[h, j8], j8), vector(x0[h, j16], j16)), j32)", "cat"),
        ("element(vector(x0[h, j16], j16), j32)", "element"),
        ("element(matmul(vector(x0[h, j32], j32), x0[k32, k32]), j32)", "matmul"),
        ("element(matmul(vector(x0[h, j32], j32), x0[k32 + 1, c32]), j32)", "can leave its shape"),
        ("vector(x0[h, j32], j32)", "only the elements"),
        ("x0[k32, c32]", "only the elements"),
    ],
)
def test_the_op_refuses_a_malformed_vector(value, reason):
    program = f"y0 = empty(bf16, [32, 32], [0, 1])\nfor h in rows(32):\n    y0[h, j32] = {value}"
    assert reason in Rows("mix", [randn(32, 32)], program, []).unsupported()


def same_on_a_cpu(name):
    """A CPU divides by a number where a GPU multiplies, so this quantiser multiplies."""
    return batched_indexer(name, width=16, quantiser=by_reciprocal)


@pytest.mark.parametrize("name", ["linear", "in_fp32"])
def test_generated_code_is_one_launch_with_eagers_bytes(pretending, kernels, name):
    fn, args = seeded(same_on_a_cpu, name)
    code = pretending(code_of, same_on_a_cpu, (name,))
    assert offline.launches(code) == ["fuse_pass_indexer_k"]
    backend = "fuse_pass" if kernels == "cuda" else emulation.backend_running(code)
    assert_same_bytes(fn, [arg.to(kernels) for arg in args], backend)


def built(name, capability):
    with torch.device("meta"):
        work = ROW_SHAPES[name](True)
    code = offline.generated_code(work.fn, work.args, backend="fuse_pass")
    (kernel,) = offline.build(code, capability).values()
    return offline.launches(code), "mma" in kernel.asm["ptx"]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "capability"), [("32768xmatrix", 89), ("32768xbutterflies", 90)])
def test_the_benchmarks_indexer_builds_as_one_kernel(pretending, size, capability):
    assert pretending(built, f"hadamard_store_{size}", capability) == (["fuse_pass_indexer_k"], "matrix" in size)
