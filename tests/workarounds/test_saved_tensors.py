"""A write between the two passes gives eager's gradient, or autograd's error."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager
from torch._inductor.utils import fresh_cache, run_and_get_code
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor

from fuse_pass import FusedBackend, inductor_config

ROW = [1]
STATISTICS = torch.ones(8), torch.ones(8)


def enqueued_after(x, weight):
    scores = x.clone() @ weight
    x[ROW] = 3.0
    return (scores,)


def enqueued_before(x, weight):
    x[ROW] = 3.0
    return (x.clone() @ weight,)


def enqueued_before_and_after(x, weight):
    x[1] = weight[0].detach()
    scores = x.clone() @ weight
    x[2] = weight[1].detach()
    return (scores,)


@torch.compiler.nested_compile_region
def region(x, weight, clones):
    return (x.clone() if clones else x) @ weight


def overwritten_with_no_copy(x, weight):
    scores = (x.T * 2 * weight[0, :4]).sin()
    x.mul_(2)
    return (scores,)


def copy_of_a_result(x, weight):
    hidden = x @ weight
    return hidden.clone() @ weight, hidden


def result_that_is_a_copy(x, weight):
    hidden = (x @ weight).exp()
    return hidden @ weight, hidden.clone()


def logits_and_a_copy_of_the_last(x, weight):
    loss, scores = logits(x, weight)
    return loss, scores[:, -1].detach().clone(), scores


def frozen_batch_norm(x, weight):
    return (F.batch_norm(x * weight[0], STATISTICS[0], STATISTICS[1], weight[1], weight[2]),)


def logits(x, weight):
    scores = x.view(2, 2, 8) @ weight
    return (scores * 2).sin(), scores


def detached_result(x, weight):
    hidden = x @ weight
    return (hidden * 2).sin(), hidden.detach()


def computed_again(x, weight):
    return ((x * 2 * weight[0]).sin(),)


def view_of_the_scores(x, weight):
    return (computed_again(x, weight)[0][1:],)


COPIED = {
    "clone": lambda x, weight: (x.clone() @ weight,),
    "clone that is computed again": lambda x, weight: ((x.clone() * weight[0]).sin(),),
    "clone of a slice": lambda x, weight: (x[1:].clone() @ weight,),
    "clone beside a use whose gradient is not taken": lambda x, weight: (x.clone() @ weight, x @ (weight * 2), x),
    "to": lambda x, weight: (x.to(copy=True) @ weight,),
    "copy_": lambda x, weight: (torch.empty_like(x).copy_(x) @ weight,),
    "cat of one": lambda x, weight: (torch.cat([x[:0], x]) @ weight,),
    "cat of a split": lambda x, weight: (torch.cat(x.split([3, 5], 1), 1) @ weight,),
    **{fn.__name__: fn for fn in (enqueued_after, enqueued_before, enqueued_before_and_after)},
    **{fn.__name__: fn for fn in (overwritten_with_no_copy, copy_of_a_result, result_that_is_a_copy)},
    "clone in a region": lambda x, weight: (region(x, weight, True),),
    "clone for a region": lambda x, weight: (region(x.clone(), weight, False),),
}
CHECKED = {"view of an input": lambda x, weight: (x.repeat(1, 1) @ weight,), "view as a result": logits}
EXPOSED = {
    "view of an input": CHECKED["view of an input"],
    **{fn.__name__: fn for fn in (detached_result, computed_again, view_of_the_scores)},
}
UNCOPIED = {
    **CHECKED,
    "saved by eager too": lambda x, weight: (x @ weight + x.clone(),),
    **{fn.__name__: fn for fn in (logits_and_a_copy_of_the_last, frozen_batch_norm)},
    "idle dropout": lambda x, weight: (F.dropout(x, 0.0) @ weight,),
}


def gradient(fn, device, write=True, wrap=lambda x: x):
    """The caller writes to the last of the further results, or if there is none to the input."""
    torch.manual_seed(0)
    x, weight = wrap(torch.randn(4, 8, device=device)), wrap(torch.randn(8, 8, device=device) / 4).requires_grad_()
    scores, *others = fn(x, weight)
    if write:
        [x, *others][-1].mul_(2)
    scores.sum().backward()
    return weight.grad


def subclass(x):
    return TwoTensor(x, x + 1)


def forced(fn, **kwargs):
    return torch.compile(fn, backend=FusedBackend(force=True), fullgraph=True, **kwargs)


@pytest.mark.many
@pytest.mark.parametrize("name", COPIED)
def test_the_gradient_is_eagers_after_a_write(name, device):
    torch.testing.assert_close(gradient(forced(COPIED[name]), device), gradient(COPIED[name], device))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["enqueued_before", "copy_of_a_result"])
def test_so_it_is_with_symbolic_sizes_and_no_backend(name, device):
    compiled = torch.compile(COPIED[name], options=inductor_config(force=True), dynamic=True)
    torch.testing.assert_close(gradient(compiled, device), gradient(COPIED[name], device))


@pytest.mark.parametrize("name", CHECKED)
def test_a_write_to_what_was_saved_with_no_copy_raises(name, device):
    compiled = forced(CHECKED[name])
    torch.testing.assert_close(gradient(compiled, device, write=False), gradient(CHECKED[name], device, write=False))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(compiled, device)


@pytest.mark.many
@pytest.mark.parametrize("name", EXPOSED)
def test_a_write_to_a_subclass_raises(name, device):
    compiled = forced(EXPOSED[name])
    got, want = (gradient(fn, device, write=False, wrap=subclass) for fn in (compiled, EXPOSED[name]))
    torch.testing.assert_close((got.a, got.b), (want.a, want.b))
    with pytest.raises(RuntimeError, match=r"a TwoTensor of shape .* modified by an inplace operation"):
        gradient(compiled, device, wrap=subclass)


@pytest.mark.slow
@pytest.mark.parametrize("entry", [{"backend": FusedBackend(force=True)}, {"options": inductor_config(force=True)}])
def test_so_it_does_from_a_cached_graph(entry):
    with fresh_cache():
        for hits in (0, 1):
            torch.compiler.reset()
            counters.clear()
            gradient(compiled := torch.compile(computed_again, **entry), "cpu", write=False, wrap=subclass)
            assert counters["aot_autograd"]["autograd_cache_hit"] == hits
            with pytest.raises(RuntimeError, match="a TwoTensor"):
                gradient(compiled, "cpu", wrap=subclass)


@pytest.mark.slow
def test_the_check_of_a_subclass_keeps_no_memory_alive_and_outlasts_the_tensor():
    compiled, weight = forced(computed_again), subclass(torch.randn(8, 8)).requires_grad_()
    x = subclass(torch.randn(4, 8))
    (first,), memory = compiled(x, weight), StorageWeakRef(x.a.untyped_storage())
    first.sum().backward()
    x = subclass(torch.randn(4, 8))
    assert memory.expired()
    (second,) = compiled(x, weight)
    x.mul_(2)
    del x
    with pytest.raises(RuntimeError, match="a TwoTensor"):
        second.sum().backward()


@pytest.mark.slow
def test_compiled_autograd_traces_past_the_check_of_a_subclass():
    with compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        got = gradient(forced(computed_again), "cpu", write=False, wrap=subclass)
    torch.testing.assert_close(got.b, gradient(computed_again, "cpu", write=False, wrap=subclass).b)


def allocations(compiled, **how):
    _, sources = run_and_get_code(gradient, compiled, "cpu", write=False, **how)
    return [source.count("= empty_strided_cpu(") for source in sources]


@pytest.mark.slow
@pytest.mark.parametrize("name", UNCOPIED)
def test_no_copy_is_made_that_the_model_did_not_ask_for(name):
    stock = allocations(torch.compile(UNCOPIED[name]))
    assert stock and allocations(forced(UNCOPIED[name])) == stock


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPOSED)
def test_nor_is_one_made_of_a_subclass(name):
    stock = allocations(torch.compile(EXPOSED[name]), wrap=subclass)
    assert stock and allocations(forced(EXPOSED[name]), wrap=subclass) == stock


@pytest.mark.parametrize("fn", [enqueued_before_and_after, overwritten_with_no_copy])
def test_the_graphs_own_write_reaches_neither_pass(fn, device):
    def both(fn):
        results = []
        return gradient(lambda *args: results.extend(fn(*args)) or results, device, write=False), results

    torch.testing.assert_close(both(forced(fn)), both(fn))


@pytest.mark.slow
def test_a_wrapper_in_cpp_saves_a_copy_where_it_cannot_check():
    fn = CHECKED["view of an input"]
    torch.testing.assert_close(gradient(forced(fn, options={"cpp_wrapper": True}), "cpu"), gradient(fn, "cpu"))


@pytest.mark.slow
def test_of_a_large_buffer_only_the_cloned_part_is_saved(device):
    layer = torch.nn.Linear(8, 8, bias=False)
    layer.register_buffer("table", torch.randn(1000, 8))
    want, saved = layer.table[5:9].sum(0).expand(8, 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = forced(lambda: layer(layer.table[5:9].clone()))()
    layer.table.zero_()
    result.sum().backward()
    torch.testing.assert_close(layer.weight.grad, want)
    assert [x.untyped_storage().nbytes() for x in saved] == [4 * 8 * 4]


@pytest.mark.slow
def test_an_input_from_inference_mode_has_no_version_to_check():
    with torch.inference_mode():
        x = torch.randn(4, 8)
    weight = torch.randn(8, 8, requires_grad=True)
    forced(CHECKED["view of an input"])(x, weight)[0].sum().backward()
    torch.testing.assert_close(weight.grad, x.sum(0)[:, None].expand(8, 8))


@pytest.mark.gpu
@pytest.mark.parametrize("fn", [enqueued_after, copy_of_a_result, logits])
def test_the_gradient_is_eagers_in_cuda_graphs(fn):
    compiled, write = forced(fn, mode="reduce-overhead"), fn is not logits
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(gradient(compiled, "cuda", write), gradient(fn, "cuda", write))


@pytest.mark.gpu
@pytest.mark.parametrize("partitioned", [True, False])
@pytest.mark.parametrize("name", EXPOSED)
def test_no_write_is_missed_in_cuda_graphs(name, partitioned):
    """The input stays at one address, as a buffer does, so the CUDA graph takes no copy of it."""
    x, weight = torch.randn(4, 8, device="cuda"), torch.randn(8, 8, device="cuda").div(4).requires_grad_()
    torch._dynamo.mark_static_address(x)
    compiled = forced(EXPOSED[name], options={"triton.cudagraphs": True, "graph_partition": partitioned})

    def step(fn, write):
        torch.compiler.cudagraph_mark_step_begin()
        scores, *others = fn(x.copy_(weight.detach()[:4]), weight)
        if write:
            [x, *others][-1].mul_(2)
        return torch.autograd.grad(scores.sum(), weight)[0].clone()

    want = step(EXPOSED[name], write=True)
    for _ in range(3):
        torch.testing.assert_close(step(compiled, write=not partitioned), want)
    assert get_manager(0, create_if_none_exists=False).roots
    if partitioned:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            step(compiled, write=True)


@pytest.mark.gpu
def test_nor_is_a_write_to_a_subclass():
    compiled = forced(detached_result, mode="reduce-overhead")
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        gradient(compiled, "cuda", write=False, wrap=subclass)
    assert get_manager(0, create_if_none_exists=False).roots
    with pytest.raises(RuntimeError, match="a TwoTensor"):
        gradient(compiled, "cuda", wrap=subclass)
