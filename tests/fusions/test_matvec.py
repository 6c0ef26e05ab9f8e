"""Products of a few rows: what a site takes in, its values, what is no site, and what the default policy leaves."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import fuse_pass
from benchmarks.models import randn
from fuse_pass.options import Options
from tests.support import products
from tests.support.checking import Trap, check
from tests.support.graphs import FORCE, rewritten
from tests.support.products import PRODUCTS, experts, feed_forward, fetch, fp8, int8, matrix, projections, rms
from tests.support.rows import both_ways


def forced(build, **options):
    fn, args = build
    return rewritten(fn, *args, **options)


def test_a_feed_forward_layer_is_two_launches():
    result = forced(feed_forward(), identical=0.9)
    assert result.report.fused == {"matvec": 3, "rms_norm": 1}
    assert_expected_inline(
        result.text,
        """\
t0 = matvec(in0, in1, in2, in3):
    y0 = empty(bf16, [1, 1, 96], [0, 1, 2])
    for h in rows(96):
        t0 = x1[0, 0, j64]
        t1 = bf16(x0[j64] * bf16(t0 * rsqrt(sum(t0 * t0, j64) / 64.0 + 1e-06)))
        y0[0, 0, h] = bf16(bf16(silu(bf16(sum(t1 * x2[h, j64], j64)))) * bf16(sum(t1 * x3[h, j64], j64)))
t1 = matvec(in1, t0, in4):
    y0 = empty(bf16, [1, 1, 64], [0, 1, 2])
    for h in rows(64):
        y0[0, 0, h] = bf16(x0[0, 0, h] + bf16(sum(x1[0, 0, j96] * x2[h, j96], j96)))
return t1""",
    )


def test_products_share_a_launch_with_the_sum_in_front_of_their_norm():
    assert_expected_inline(
        forced(projections(2), identical=0.9).text,
        """\
t0 = matvec(in0, in1, in2, in3, in4, in5, in6):
    y0 = empty(bf16, [2, 64], [0, 1])
    y1 = empty(bf16, [2, 48], [0, 1])
    y2 = empty(bf16, [2, 16], [0, 1])
    y3 = empty(bf16, [2, 16], [0, 1])
    for i0, h in rows(2, 48):
        t0 = bf16(x0[i0, j64] + x1[i0, j64])
        t1 = t0 - sum(t0, j64) / 64.0
        y1[i0, h] = bf16(sum(bf16(t1 * rsqrt(sum(t1 * t1, j64) / 64.0 + 1e-05) * x2[j64]) * x3[h, j64], j64) + x4[h])
    for i0, h in rows(2, 16):
        t0 = bf16(x0[i0, j64] + x1[i0, j64])
        t1 = t0 - sum(t0, j64) / 64.0
        y2[i0, h] = bf16(sum(bf16(t1 * rsqrt(sum(t1 * t1, j64) / 64.0 + 1e-05) * x2[j64]) * x5[h, j64], j64))
    for i0, h in rows(2, 16):
        t0 = bf16(x0[i0, j64] + x1[i0, j64])
        t1 = t0 - sum(t0, j64) / 64.0
        y3[i0, h] = bf16(sum(bf16(t1 * rsqrt(sum(t1 * t1, j64) / 64.0 + 1e-05) * x2[j64]) * x6[h, j64], j64))
    for h in rows(2):
        y0[h, j64] = bf16(x0[h, j64] + x1[h, j64])
return t0, t0.1, t0.2, t0.3""",
    )


def test_experts_are_read_in_place_and_summed():
    assert_expected_inline(
        forced(experts(chosen=(5, -2)), identical=0.9).text,
        """\
t0 = matvec(in0, in1, in2):
    y0 = empty(bf16, [2, 32], [0, 1])
    for i0, h in rows(2, 32):
        t0 = x2[0, j64]
        y0[i0, h] = bf16(bf16(silu(bf16(sum(x1[wrap(x0[0, i0], 6), h, j64] * t0, j64)))) * bf16(sum(x1[wrap(x0[0, i0], 6), h + 32, j64] * t0, j64)))
t1 = matvec(in2, in0, in3, t0, in4):
    y0 = empty(bf16, [1, 64], [0, 1])
    for h in rows(64):
        y0[0, h] = bf16(x0[0, h] + bf16(bf16(bf16(sum(x2[wrap(x1[0, 0], 6), h, j32] * x3[0, j32], j32)) * x4[0, 0]) + bf16(bf16(sum(x2[wrap(x1[0, 1], 6), h, j32] * x3[1, j32], j32)) * x4[0, 1])))
return t1""",
    )


def test_quantised_weights_are_read_as_bytes():
    assert_expected_inline(
        "\n".join(forced(build(), identical=0.9).text for build in (int8, fp8)),
        """\
t0 = matvec(in0, in1, in2):
    y0 = empty(bf16, [1, 40], [0, 1])
    for h in rows(40):
        y0[0, h] = bf16(bf16(sum(x0[0, j64] * x1[h, j64], j64)) * bf16(x2[h]))
return t0
t0 = matvec(in0, in1, in2):
    y0 = empty(bf16, [3, 40], [0, 1])
    for i0, h in rows(3, 40):
        y0[i0, h] = bf16(sum(x0[i0, j64] * bf16(x1[h, j64] * x2[h, 0]), j64))
return t0""",
    )


def test_what_each_takes_in():
    def line(name):
        result = forced(PRODUCTS[name](), options=FORCE.updated(verify=True))
        sites = [site.absorbed for site in result.report.sites if site.family == "matvec" and site.outcome == "fused"]
        return f"{name}: {'; '.join(dict.fromkeys(sites))}"

    names = ("clamped_and_packed", "capped_logits", "modulations", "experts_of_two_tokens", "residual_in_place")
    assert_expected_inline(
        "\n".join(map(line, names)),
        """\
clamped_and_packed: product + clamped SwiGLU
capped_logits: RMSNorm + product + tanh
modulations: SiLU + 2 products
experts_of_two_tokens: expert product + SiLU; expert product + add
residual_in_place: RMSNorm + product + add""",
    )


def through_the_kernel(device, fn, args, tolerance=None, card=1):
    with both_ways(card) as calls:
        result = rewritten(fn, *(arg.to(device) for arg in args), tolerance=tolerance)
    assert any(op.name == "matvec" for op in calls)
    return result


@pytest.mark.many
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.once
def test_the_kernel_matches_its_reference_and_eager(name, kernels):
    assert {"mm", "addmm", "bmm"}.isdisjoint(through_the_kernel(kernels, *PRODUCTS[name]()).calls)


@pytest.mark.parametrize(("width", "card"), [(33000, 1), (8200, 132)], ids=["looped", "one_head_a_program"])
def test_long_rows(width, card, kernels):
    args = randn(1, width), randn(width), matrix(3, width)
    result = through_the_kernel(kernels, lambda x, scale, w: F.linear(rms(x, scale), w), args, card=card)
    assert result.work == ["matvec"]


def test_symbolic_rows_are_right_at_every_number(kernels):
    fn, (_, *weights) = feed_forward(width=32, inner=32)
    calls = [tuple(arg.to(kernels) for arg in (randn(rows, 1, 32), *weights)) for rows in (3, 2, 5)]
    with both_ways(1), fuse_pass.record() as report:
        trap = Trap(fn, calls, compile_kwargs={"dynamic": True}, one_graph=True, tolerance=0.06)
        check(trap, fuse_pass.FusedBackend(force=True))
    assert report.fused["matvec"] == 3


NO_SITES = {
    "many_rows": (F.linear, (17, 64), (40, 64)),
    "short_sum": (F.linear, (1, 16), (40, 16)),
    "computed_weight": (lambda x, w: F.linear(x, w.softmax(1)), (1, 64), (40, 64)),
    "sum_of_weights": (lambda x, w, delta: F.linear(x, w + delta), (1, 64), (40, 64), (40, 64)),
    "batched": (torch.bmm, (3, 1, 64), (3, 64, 40)),
    "scaled": (lambda bias, x, w: torch.addmm(bias, x, w, alpha=2), (40,), (1, 64), (64, 40)),
    "fp64": (lambda x, w: F.linear(x.double(), w.double()), (1, 64), (40, 64)),
}


@pytest.mark.parametrize("name", NO_SITES)
def test_a_near_miss_stays(name):
    fn, *shapes = NO_SITES[name]
    assert not rewritten(fn, *(randn(*shape) for shape in shapes)).report.found


def test_no_part_of_a_weight_is_read_twice_for_a_neighbour():
    def fn(x, w):
        y = F.linear(x, w)
        return y / y.sum(-1, True)

    assert rewritten(fn, randn(1, 64).abs(), matrix(8, 64).abs()).work == ["matvec", "sum", "div"]


def test_a_scale_for_each_group_of_terms_has_a_reason():
    def fn(x, w, scales):
        return F.linear(x, (w.unflatten(1, (4, 32)) * scales).flatten(1))

    (site,) = rewritten(fn, randn(1, 128), matrix(40, 128), randn(40, 4, 1)).report.sites
    assert site.outcome == "left" and "several runs" in site.reason


def test_no_weight_is_read_ahead_of_another_librarys_op():
    def fn(x, first, second):
        return fetch(F.linear(x, first)) * F.linear(x, second)

    assert rewritten(fn, randn(1, 64), matrix(40, 64), matrix(40, 64)).work == ["matvec", "fetch", "matvec"]


def test_a_disabled_family_keeps_its_nodes_and_leaves_the_others():
    assert forced(feed_forward(), options=FORCE.updated(disable="matvec")).report.fused == {"rms_norm": 1}
    result = forced(feed_forward(), options=FORCE.updated(disable="rms_norm"))
    assert result.report.fused == {"matvec": 3} and "rsqrt" in result.calls


def test_an_expert_out_of_range_is_an_error():
    fn, args = experts(chosen=(6, 0))
    with pytest.raises(IndexError), torch.no_grad():
        torch.compile(fn, backend=fuse_pass.FusedBackend(force=True))(*args)


def test_counters_advance_together():
    def fn(first, second, read, other):
        for counter in (first, second, read):
            counter.add_(1)
        other.add_(2)
        return first.new_ones(3) * read

    assert_expected_inline(
        rewritten(fn, *(torch.tensor(count) for count in range(4))).text,
        """\
t0 = add(in0, 1)
t1 = add(in1, 2)
t2 = full([3], 1, dtype=torch.int64)
t3 = mul(t2, t0)
t4 = _foreach_add([in2, in3], 1)
t5 = copy_(in2, t4)
t6 = copy_(in3, t4.1)
t7 = copy_(in0, t0)
t8 = copy_(in1, t1)
return t3""",
    )


def by_columns():
    return lambda x, w: (x @ w).relu(), (randn(1, 64), matrix(64, 40))


def large(rows):
    with torch.device("meta"):
        return feed_forward(rows, 4096, 14336)


# Each has a program, what an H100 says of it, and whether an A100 fuses it.
POLICY = {
    "one_row": (feed_forward, "RMSNorm + 2 products", False),
    "four_rows": (lambda: feed_forward(4), "RMSNorm + 2 products", False),
    "two_rows_of_a_large_model": (lambda: large(2), "RMSNorm + 2 products", False),
    "three_rows_of_a_large_model": (lambda: large(3), "over 16 MiB", False),
    "eight_rows": (lambda: int8(8), "tensor cores", False),
    "alone": (lambda: (F.linear, (randn(1, 64), matrix(40, 64))), "product", False),
    "by_columns": (by_columns, "not stored by rows", False),
    "experts": (lambda: experts(3), "expert product", True),
    "int8": (lambda: int8(4), "int8 product", True),
}


@pytest.mark.many
@pytest.mark.parametrize("name", POLICY)
def test_the_default_policy(name, card_of):
    build, reason, saves_bytes = POLICY[name]
    sites = []
    for capability in ((9, 0), (8, 0)):
        card_of(capability)
        report = forced(build(), options=Options(), fake_gpu=True).report
        sites.append(next(site for site in report.sites if site.family == "matvec"))
    assert reason in sites[0].reason and (sites[0].outcome == "fused") == ("product" in reason)
    assert (sites[1].outcome == "fused") == saves_bytes


def test_the_norm_of_a_product_that_is_left_goes_to_its_own_family(card_of):
    card_of((9, 0))
    report = forced(feed_forward(8), options=Options(), fake_gpu=True).report
    assert [(site.outcome, site.absorbed) for site in report.sites if site.family != "matvec"] == [("fused", "RMSNorm")]


@pytest.mark.many
def test_random_layers(seed, kernels):
    fn, args, source = products.generate(seed)
    print(source)
    through_the_kernel(kernels, fn, args, 1e-3 if args[0].dtype == torch.float32 else 0.1)


@pytest.mark.parametrize("rows", [1, 8])
def test_with_no_gpu_the_report_still_has_the_norm(rows):
    report = forced(feed_forward(rows), options=Options()).report
    (norm,) = (site for site in report.sites if site.family == "rms_norm")
    assert norm.reason.endswith("a GPU would fuse it") and ("product" in norm.absorbed) == (rows == 1)


@pytest.mark.parametrize(
    ("front", "shape", "taken"),
    [
        (F.gelu, (1, 16384), False),
        (F.gelu, (1, 1024), True),
        (lambda x: F.rms_norm(x, (16384,)), (1, 16384), True),
        (lambda x: x.mean(1), (1, 12, 8192), False),
    ],
    ids=["long_gelu", "short_gelu", "long_norm", "pooled"],
)
def test_work_that_would_not_hide_behind_the_weight_stays_outside(front, shape, taken):
    with torch.device("meta"):
        args = randn(*shape), matrix(4096, shape[-1])
    work = rewritten(lambda x, w: F.linear(front(x), w), *args, fake_gpu=True).work
    assert work[-1] == "matvec" and (len(work) == 1) == taken


def test_a_large_product_with_scattered_rows_has_a_reason():
    with torch.device("meta"):
        args = randn(1, 8192, 64), matrix(4096, 8192)
    (site,) = rewritten(lambda x, w: F.linear(x[..., -1], w), *args, fake_gpu=True).report.sites
    assert site.outcome == "left" and "slow to read" in site.reason
