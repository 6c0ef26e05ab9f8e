"""A kernel that one of Inductor's worker processes builds gets the same launcher as one built in place."""

import ast
import pickle
import types
from unittest import mock

import pytest
from torch._inductor.async_compile import AsyncCompile, SubprocPool
from torch._inductor.graph import GraphLowering

from benchmarks.subgraphs import SUBGRAPHS
from fuse_pass._torch.settings import STATIC_LAUNCH
from tests.support import offline


def kernel_sources(code):
    calls = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)]
    named = [call.args[:2] for call in calls if ast.unparse(call.func) == "async_compile.triton"]
    return [(name.value, source.value) for name, source in named]


def job_for_a_worker(name, source):
    def dumps(job):
        raise offline.Generated(pickle.dumps(job))

    pool = object.__new__(SubprocPool)
    pool.pickler = types.SimpleNamespace(dumps=dumps)
    with (
        mock.patch.multiple(AsyncCompile, use_process_pool=lambda *_: True, process_pool=lambda *_: pool),
        pytest.raises(offline.Generated) as sent,
    ):
        AsyncCompile().triton(name, source)
    return sent.value.args[0]


def launchers(name, options):
    def stop_with_jobs(graph):
        raise offline.Generated([job_for_a_worker(*each) for each in kernel_sources(graph.codegen()[0].value)])

    work = SUBGRAPHS[name](False)
    with mock.patch.object(GraphLowering, "compile_to_module", stop_with_jobs):
        jobs = offline.generated_code(work.fn, work.args, backend="fuse_pass", options=options)
    # The compilation is over, so its options are gone, as they are in a worker.
    with mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"):
        tuners = [pickle.loads(pickle.dumps(pickle.loads(job)()[0])) for job in jobs]
    ours = [tuner for tuner in tuners if tuner.inductor_meta["kernel_name"].startswith("fuse_pass")]
    return {type(result).__name__ for tuner in ours for result in tuner.compile_results}


@pytest.mark.slow
@pytest.mark.skipif(STATIC_LAUNCH in AsyncCompile.triton.__code__.co_names, reason="this release sends the option")
@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("group_norm_unet_nhwc", {}, "StaticTritonCompileResult"),
        ("channel_rms_silu", {}, "StaticTritonCompileResult"),
        ("qk_half_split", {}, "StaticTritonCompileResult"),
        ("qk_half_split", {STATIC_LAUNCH: False}, "TritonCompileResult"),
    ],
)
def test_our_kernels_are_launched_statically_unless_the_user_says_no(pretending, name, options, expected):
    assert pretending(launchers, name, options | {"fuse_pass.force": True}) == {expected}
