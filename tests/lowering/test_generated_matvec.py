"""Products of a few rows through Inductor's generated CUDA code."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from benchmarks.models import decode, qwen3_config, randn
from fuse_kernels import hardware
from fuse_pass import fused_backend
from tests.support import offline
from tests.support.generated import check_generated
from tests.support.products import feed_forward, fetch, matrix, named


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ragged", "projections", "experts", "int8", "weight_is_a_view", "residual_in_place"])
@pytest.mark.once
def test_it_gives_eagers_results(name, kernels, pretending):
    check_generated(kernels, pretending, named, name, force=True)


def counted(name):
    """The first counter's old value is needed for another input."""

    def saved(first, second, third, cache, x):
        cache.copy_(first)

    def masked(first, second, third, cache, x):
        cache.copy_(torch.where(torch.arange(8, device=x.device)[:, None] == first, x, cache))

    def indexed(first, second, third, cache, x):
        cache.index_copy_(0, first.view(1), x)

    write = locals()[name]

    def fn(first, second, third, cache, x):
        write(first, second, third, cache, x)
        for counter in (first, second, third):
            counter.add_(1)
        return F.rms_norm(x, (32,))

    return fn, (*map(torch.tensor, (3, 5, 7)), randn(8, 32), randn(1, 32))


@pytest.mark.parametrize("name", ["saved", "masked", "indexed"])
def test_a_counter_advances_behind_those_that_read_it(name, kernels, pretending):
    check_generated(kernels, pretending, counted, name, force=True)


def launches_of_a_step(layers):
    with torch.device("meta"):
        work = decode(qwen3_config(1024, 3072, 16, 8, layers), 1, 512)
    code = offline.generated_code(work.fn, work.args, work.kwargs, backend="fuse_pass")
    return " ".join(re.sub(r"fuse_pass_|(?<=triton_...).*", "", name) for name in offline.launches(code))


@pytest.mark.slow
def test_the_launches_of_a_decoding_step(pretending):
    assert_expected_inline(
        pretending(launches_of_a_step, 3),
        """matvec triton_poi qk_norm_rope triton_poi visible_blocks attention attention_join matvec matvec matvec matvec qk_norm_rope attention attention_join matvec matvec matvec matvec qk_norm_rope attention attention_join matvec matvec matvec rms_norm triton_for""",
    )


def loads_and_barriers():
    with torch.device("meta"):
        program = feed_forward(1, 4096, 14336)
    kernels = offline.build(offline.generated_code(*program, backend="fuse_pass")).values()
    return [re.findall(r"ld\.global\S*\.(v4)\.b32|ld\.global|(bar)\.sync", kernel.asm["ptx"]) for kernel in kernels]


def test_whole_vectors_are_in_flight_before_the_first_sum(pretending):
    orders = [
        "".join("V" if vector else "|" if barrier else "s" for vector, barrier in each)
        for each in pretending(loads_and_barriers)
    ]
    assert len(orders) == 2 and all(re.fullmatch(r"(s?V){14,}s?\|+", order) for order in orders), orders


def loads_ahead(name):
    """For each of our launches, the number of loads in front of its wait."""

    def chain(x, first, second, bias):
        return F.linear(F.linear(x, first).relu(), second, bias)

    def written(x, first, second, bias):
        y = F.linear(x, first).relu()
        bias[y[0, :2].argsort()] = y[0, 2:4]
        return F.linear(y, second, bias)

    def chosen(x, first, second, bias):
        y = F.linear(x, first)
        return torch.bmm(second.view(2, 16, 48)[y[0, :2].argsort()], y.expand(2, -1)[..., None])

    def fetched(x, first, second, bias):
        y = F.linear(x, first)
        return y[:, :32] + F.linear(fetch(y), second)

    args = randn(1, 64), matrix(48, 64), matrix(32, 48), randn(32)
    code = offline.generated_code(locals()[name], args, backend="fuse_pass")
    ahead = [kernel.asm["ptx"].split("griddepcontrol.wait")[-2] for kernel in offline.build(code).values()]
    assert code.count("'launch_pdl': True") == len(ahead) and not any("st.global" in text for text in ahead)
    return [text.count("ld.global") for text in ahead]


@pytest.mark.parametrize(
    ("name", "expected"), [("chain", [0, 2]), ("written", [0, 1]), ("chosen", [0, 0]), ("fetched", [0, 0])]
)
def test_only_what_no_running_kernel_can_write_is_loaded_ahead_of_the_wait(name, expected, pretending):
    assert pretending(loads_ahead, name) == expected


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 4])
@torch.no_grad()
@torch._inductor.config.patch(force_disable_caches=True, deterministic=True)
def test_an_early_launch_changes_no_bit_in_thousands_of_steps(rows):
    def states(early):
        torch.manual_seed(0)
        torch.compiler.reset()
        with torch.device("cuda"):
            work, tokens = decode(qwen3_config(1024, 3072, 16, 8, 2), rows, 512), torch.randint(1024, (5000, rows, 1))
        step, graph = torch.compile(work.fn, backend=fused_backend), torch.cuda.CUDAGraph()
        with mock.patch.object(hardware, "launches_early", lambda _: early):
            step(*work.args, **work.kwargs)
        with torch.cuda.graph(graph):
            result = step(*work.args, **work.kwargs).last_hidden_state
        for count, token in enumerate(tokens):
            if count % 500 == 0:
                work.kwargs["past_key_values"].reset()
            work.args[0].copy_(token)
            graph.replay()
            yield result.clone()

    if not hardware.launches_early(torch.device("cuda")):
        pytest.skip("needs programmatic dependent launch")
    early, late = (torch.stack(list(states(early))) for early in (True, False))
    assert torch.equal(early, late) and not torch.equal(early[1], early[2])
