"""One small model in each way that it is deployed: forced on a CPU, and with the default backend on a GPU."""

import contextlib
from dataclasses import replace

import peft
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

import fuse_pass
from benchmarks import deployments
from benchmarks.models import BF16, Workload, prepare
from tests.support.blocks import WIDTH, Block, inputs
from tests.support.checking import left_sites

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
SLOW_CPU = pytest.param("cpu", marks=pytest.mark.slow)
SITES = {"norm_act": 1, "qk_norm_rope": 4, "gated_residual": 2, "rms_norm": 2}
TOLERANCE = {torch.float32: 1e-4, BF16: 2e-2}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(16, 32, 3), nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, WIDTH, 3))
        self.layers = nn.ModuleList([Block(), Block()])
        self.breaks = False

    def forward(self, x, gate, cos, sin, image):
        for layer in self.layers:
            x = layer(x, gate, cos, sin)
        if self.breaks:
            torch._dynamo.graph_break()
        return x, self.stem(image)


def arguments(device, dtype, tokens=10, side=12):
    with torch.device(device):
        return tuple(given.to(dtype) for given in (*inputs(tokens), torch.randn(2, 16, side, side + 2)))


def workload(device, dtype=None):
    dtype = dtype or (torch.float32 if device == "cpu" else BF16)
    return Workload(prepare(Model().to(device), dtype), arguments(device, dtype))


def backend_for(device):
    return fuse_pass.FusedBackend(force=device == "cpu")


def error(got, want):
    """Of the worst tensor."""
    pairs = zip(got, want, strict=True)
    return torch.stack([(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max().item()


def assert_right(compiled, work, tolerance=None):
    """Returns eager's result."""
    with torch.no_grad():
        want = work.fn(*work.args)
        assert error(compiled(*work.args), want) < (tolerance or TOLERANCE[want[0].dtype])
    return want


def assert_fused(report, sites=SITES):
    """A LoRA's branch and a quantised layer's scale are further sites."""
    assert {family: min(report.fused[family], count) for family, count in sites.items()} == sites, report


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("context", "dtype", "how"),
    [
        (torch.inference_mode, BF16, {}),
        (lambda: torch.autocast("cuda", BF16), torch.float32, {}),
        (lambda: torch._inductor.config.patch(freezing=True), BF16, {}),
        (contextlib.nullcontext, BF16, {"mode": "reduce-overhead"}),
        (contextlib.nullcontext, BF16, {"mode": "max-autotune"}),
    ],
    ids=["inference_mode", "autocast", "freezing", "reduce_overhead", "max_autotune"],
)
def test_modes(context, dtype, how):
    work = workload("cuda", dtype)
    compiled = torch.compile(work.fn, backend="fuse_pass", **how)
    counters.clear()
    with context(), fuse_pass.record() as report:
        for _ in range(5):
            assert_right(compiled, replace(work, args=arguments("cuda", dtype)), TOLERANCE[BF16])
    assert report.fused == SITES, report
    assert not counters["inductor"]["cudagraph_skips"]
    if "mode" in how:
        assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).current_node is not None


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_graph_breaks(device):
    work = workload(device)
    work.fn.breaks = True
    counters.clear()
    with fuse_pass.record() as report:
        assert_right(torch.compile(work.fn, backend=backend_for(device)), work)
    assert counters["stats"]["unique_graphs"] > 1
    assert report.fused == SITES, report


@pytest.mark.parametrize("device", [SLOW_CPU, GPU])
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.once
def test_new_sizes_and_strides_compile_no_more_often_than_under_inductor(dynamic, device):
    work = workload(device)

    def compilations(backend):
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(work.fn, backend=backend, dynamic=dynamic)
        for tokens, side, gap in [(6, 12, 8), (9, 21, 24), (3, 9, 5), (130, 70, 16)]:
            given = arguments(device, work.args[0].dtype, tokens, side)
            apart = [nn.functional.pad(each, (0, gap))[..., :-gap] for each in given]
            assert_right(compiled, replace(work, args=apart))
        return counters["stats"]["unique_graphs"]

    with fuse_pass.record() as report:
        assert compilations(backend_for(device)) <= compilations("inductor")
    assert not left_sites(report), report
    assert_fused(report)


class Scaling(CustomGraphPass):
    """Changes each `x * 3` to `x * factor`."""

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
            if node.args[1] == 3:
                node.update_arg(1, self.factor)

    def uuid(self):
        return str(self.factor)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("hook", ["joint_custom_pre_pass", "post_grad_custom_post_pass"])
def test_a_users_pass_in_inductors_config_takes_effect_and_is_in_the_cache_key(hook, device):
    def fn(x, factor=3):
        return nn.functional.silu(nn.functional.group_norm(x, 4)), x.flip(0) * factor

    x = torch.randn(2, 16, 12, 14, device=device)
    for factor in (5, 7):
        torch.compiler.reset()
        with torch._inductor.config.patch({hook: Scaling(factor)}), fuse_pass.record() as report:
            got = torch.compile(fn, backend=backend_for(device))(x)
        torch.testing.assert_close(got, fn(x, factor), rtol=1e-4, atol=1e-4)
        assert report.fused == {"norm_act": 1}


@pytest.mark.parametrize("device", [SLOW_CPU, GPU])
@pytest.mark.parametrize("deploy", [deployments.training, deployments.lora_training])
@pytest.mark.filterwarnings("ignore:.* runs in eval mode with gradients on")  # The workloads are trained in that mode.
@pytest.mark.once
def test_gradients_are_as_close_to_eagers_as_inductors(deploy, device):
    work = deploy(workload(device, BF16))

    def step(backend):
        torch.compiler.reset()
        result = (torch.compile(work.fn, backend=backend) if backend else work.fn)(*work.args)
        return [torch.cat([gradient.flatten() for gradient in deployments.gradients(work, result)])]

    want = step(None)
    stock = error(step("inductor"), want)
    for force in (False, True):
        with fuse_pass.record() as report:
            assert error(step(fuse_pass.FusedBackend(force=force)), want) <= 1.25 * stock
        has_frozen_sites = device == "cuda" and deploy is deployments.lora_training  # in front of the first adapter
        assert report.found and bool(report.fused) == (force or has_frozen_sites), report


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_lora_is_hot_swapped_with_no_new_compilation(device):
    work = deployments.swapped_lora(workload(device))
    compiled = torch.compile(work.fn, backend=backend_for(device), fullgraph=True)
    with fuse_pass.record() as report:
        before = assert_right(compiled, work)
    work.change()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert error(assert_right(compiled, work), before) > 3 * TOLERANCE[BF16]
    assert_fused(report)


@pytest.mark.slow
@pytest.mark.parametrize("device", [SLOW_CPU, GPU])
def test_each_of_two_unmerged_loras_gives_its_own_results(device):
    work = workload(device)
    net = peft.get_peft_model(work.fn, deployments.lora_config(work.fn), "first")
    net.add_adapter("second", deployments.lora_config(work.fn))
    work, compiled, results = replace(work, fn=net.eval()), torch.compile(net, backend=backend_for(device)), []
    with fuse_pass.record() as report:
        for name in ("first", "second", "first"):
            net.set_adapter(name)
            results.append(assert_right(compiled, work))
    assert error(results[1], results[0]) > 3 * TOLERANCE[BF16]
    assert_fused(report, SITES | {"norm_act": 0})  # On so small an image, the adapter's cast would cost a launch.


def offloaded(deploy, device):
    """Unless a model has a tensor outside its blocks, diffusers does not wait for its copies, even in eager."""
    work = workload(device)
    work.fn.register_buffer("outside", torch.zeros(1, device=device))
    return deploy(work)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("deploy", [deployments.offload, deployments.group_offload])
@pytest.mark.once
def test_cpu_offload(deploy, device):
    work = offloaded(deploy, device)
    compiled = torch.compile(work.fn, backend=backend_for(device), dynamic=work.dynamic)
    with fuse_pass.record() as report:
        for _ in range(2):
            assert_right(compiled, work)
    assert report.fused.keys() >= SITES.keys() - {"norm_act"}, report
    assert {weight.device.type for weight in work.fn.layers.parameters()} <= {"cpu", "meta"}


@pytest.mark.gpu
def test_group_offload_waits_for_weights_that_come_late(monkeypatch):
    from diffusers.hooks.group_offloading import ModuleGroup

    copy = ModuleGroup._process_tensors_from_modules

    def late(*args, **kwargs):
        torch.cuda._sleep(100_000_000)
        copy(*args, **kwargs)

    monkeypatch.setattr(ModuleGroup, "_process_tensors_from_modules", late)
    work = offloaded(deployments.group_offload, "cuda")
    compiled = torch.compile(work.fn, backend="fuse_pass", dynamic=work.dynamic)
    assert_right(compiled, work)
    with torch.no_grad():
        for _ in range(3):
            for weight in work.fn.stem.parameters():
                weight.neg_()  # so that what the last call left on the GPU is wrong
            assert error(compiled(*work.args), work.fn(*work.args)) < TOLERANCE[BF16]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("deploy", "device"),
    [(deployments.int8, "cpu")]
    + [pytest.param(deploy, "cuda", marks=pytest.mark.gpu) for deploy in (deployments.int8, deployments.fp8)],
    ids=["int8-cpu", "int8-cuda", "fp8-cuda"],
)
def test_quantised_linears(deploy, device):
    if deploy is deployments.fp8 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8")
    work = deploy(workload(device))
    assert type(work.fn.layers[0].q.weight) is not nn.Parameter
    with fuse_pass.record() as report:
        compiled = torch.compile(work.fn, backend=backend_for(device), fullgraph=True)
        assert_right(compiled, work, 0.1 if deploy is deployments.fp8 else None)  # a rounding to fp8 may flip
    assert_fused(report)
