"""The backend among the other things that a deployment does."""

import contextlib
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.utils import counters

import fuse_pass
from tests.support.blocks import SITES, Block, inputs

FORCED = fuse_pass.FusedBackend(force=True)


def assert_right(compiled, block, args, tolerance=1e-4):
    torch.testing.assert_close(compiled(*args), block(*args), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("context", "how", "tolerance"),
    [
        (torch.inference_mode, {}, 1e-4),
        (lambda: torch.autocast("cpu", torch.bfloat16), {}, 5e-2),
        (lambda: torch._inductor.config.patch(freezing=True), {}, 1e-4),  # as an option it comes too late for Dynamo
    ],
    ids=["inference_mode", "autocast", "freezing"],
)
def test_modes(context, how, tolerance):
    block = Block().eval()
    with torch.no_grad(), context(), fuse_pass.record() as report:
        assert_right(torch.compile(block, backend=FORCED, **how), block, inputs(), tolerance)
    assert report.fused == SITES


@pytest.mark.slow
@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 2), (True, 1)])
def test_new_lengths_compile_no_more_graphs_than_dynamo_asks_for(dynamic, graphs):
    block = Block()
    compiled = torch.compile(block, backend=FORCED, dynamic=dynamic)
    counters.clear()
    with torch.no_grad():
        for tokens in (6, 9, 3, 130):
            assert_right(compiled, block, inputs(tokens))
    assert counters["stats"]["unique_graphs"] == graphs


def test_two_threads_keep_their_own_options_and_reports():
    block, args = Block(), inputs()

    def run(disable):
        backend = fuse_pass.FusedBackend(force=True, disable=disable)
        with torch.no_grad(), fuse_pass.record() as report:
            assert_right(torch.compile(block, backend=backend), block, args)
        return report.fused

    with ThreadPoolExecutor(2) as pool:
        whole, without = pool.map(run, [(), "gated_residual"])
    assert (whole, without) == (SITES, {"qk_norm_rope": 2, "rms_norm": 1})


WARM = """
import json, sys, torch, fuse_pass
from tests.support.blocks import Block, inputs
block = Block()
block.norm.eps = float(sys.argv[1])
with torch.no_grad(), fuse_pass.record() as report:
    torch.compile(block, backend=fuse_pass.FusedBackend(force=True))(*inputs())
print(json.dumps([torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"], [vars(s) for s in report.sites]]))
"""


@pytest.mark.slow
def test_a_second_process_starts_warm_and_reports_the_same_sites():
    command = [sys.executable, "-c", WARM, str(1 / time.time())]  # an eps that no cache has seen
    cold, warm = (json.loads(subprocess.check_output(command)) for _ in range(2))
    assert (cold[0], warm[0]) == (0, 1)
    assert warm[1] == cold[1] != []


@pytest.mark.slow
def test_sites_fuse_on_the_shards_of_two_processes(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = ([sys.executable, "-m", "tests.support.parallel", rank, tmp_path] for rank in "01")
    with contextlib.ExitStack() as stack:
        ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in commands]
        for rank in ranks:
            stack.callback(rank.kill)
        for rank in ranks:
            printed, _ = rank.communicate(timeout=900)
            assert rank.returncode == 0
            assert json.loads(printed.splitlines()[-1]) == {"tensor": SITES, "fsdp": SITES}
