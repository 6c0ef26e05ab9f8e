"""A model's waits for streams and events take effect, though torch 2.11 drops them from a graph that it compiles."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fuse_pass
from fuse_pass.faults import FusePassWarning

BACKENDS = pytest.mark.parametrize("how", [{}, {"force": True}, {"exact": True}], ids=["default", "force", "exact"])
DROPPING = pytest.mark.skipif(torch.__version__ >= "2.12", reason="later releases handle waits themselves")
CYCLES = 200_000_000  # far longer than the host needs to launch a graph


def work(x):
    return F.silu(F.group_norm(x, 4))


class Watched(torch.Stream):
    """Each wait for it calls `act`."""

    def synchronize(self):
        self.act()

    def wait_stream(self, other):
        self.act()


def watched(act):
    stream = Watched(device="cpu")
    stream.act = act
    return stream


@BACKENDS
@pytest.mark.parametrize("wait", [lambda s: s.synchronize(), lambda s: s.wait_stream(s)], ids=["host", "stream"])
def test_what_arrives_during_a_wait_is_read(wait, how):
    x, arriving = torch.zeros(2, 16, 6, 5), torch.randn(2, 16, 6, 5)
    memory, values, waits = x.numpy(), arriving.numpy(), []
    stream = watched(lambda: waits.append(memory.__setitem__(..., values)))

    def fn(x):
        wait(stream)
        return work(x)

    compiled = torch.compile(fn, backend=fuse_pass.FusedBackend(**how), fullgraph=True)
    with fuse_pass.record() as report:
        compiled(x)
    memory[...], waits[:] = 0, []
    torch.testing.assert_close(compiled(x), work(arriving))
    assert len(waits) == 1
    assert "force" not in how or report.fused == {"norm_act": 1}


@BACKENDS
def test_a_wait_behind_the_work_sees_it_done(how):
    out = torch.zeros(8)
    memory, seen = out.numpy(), []
    stream = watched(lambda: seen.append(memory.tolist()))

    def fn(out):
        out.add_(1)
        stream.synchronize()

    compiled = torch.compile(fn, backend=fuse_pass.FusedBackend(**how), fullgraph=True)
    for _ in range(2):
        compiled(out)
    assert seen[-1] == [2.0] * 8


@pytest.mark.parametrize("where", ["alone", "subgraph"])
def test_a_wait_with_no_work_beside_it_or_in_a_subgraph(where):
    waits, x = [], torch.ones(4)
    stream = watched(lambda: waits.append(None))

    def fn(x):
        stream.synchronize()
        return x if where == "alone" else x + 1

    outer = fn if where == "alone" else lambda x: checkpoint(fn, x, use_reentrant=False)
    compiled = torch.compile(outer, backend="fuse_pass", fullgraph=True)
    compiled(x)
    waits.clear()
    compiled(x)
    assert waits


@BACKENDS
def test_one_stream_in_a_graph_its_subgraph_and_a_backward_pass(how):
    waits, x = [], torch.ones(4, requires_grad=True)
    stream = watched(lambda: waits.append(None))

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            stream.synchronize()
            return x * 2

        @staticmethod
        def backward(context, gradient):
            stream.synchronize()
            return gradient * 2

    def fn(x):
        stream.synchronize()
        return Double.apply(x)

    compiled = torch.compile(fn, backend=fuse_pass.FusedBackend(**how), fullgraph=True)
    compiled(x)
    waits.clear()
    result = compiled(x)
    assert len(waits) >= 2
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == result.tolist() == [2.0] * 4


@DROPPING
def test_another_compiled_call_meanwhile_does_not_change_the_streams():
    waits, x = [], torch.ones(4)

    def fn(x, stream):
        y = x + 1
        stream.synchronize()
        return y

    compiled, other = torch.compile(fn, backend="fuse_pass"), watched(lambda: None)
    stream = watched(lambda: None)
    compiled(x, stream)
    stream.act = lambda: waits.append(torch.compile(fn, backend="fuse_pass")(x, other))
    compiled(x, stream)
    assert len(waits) == 2


@DROPPING
def test_a_true_that_is_copied_is_not_taken_for_non_blocking():
    stream = watched(lambda: None)

    def fn(x):
        mask = torch.zeros(4, dtype=torch.bool).copy_(True)
        stream.synchronize()
        return x * mask

    assert torch.compile(fn, backend="fuse_pass")(torch.ones(4)).tolist() == [1.0] * 4


@DROPPING
def test_an_event_is_not_recorded_before_the_graph_has_waited_for_it():
    log, event = [], torch.Event(device="cpu")

    class Logged(Watched):
        def wait_event(self, event):
            log.append("wait")

        def record_event(self, event=None):
            log.append("record")

    stream = Logged(device="cpu")
    stream.act = lambda: None

    def fn(x):
        event.wait(stream)
        event.record(stream)
        stream.synchronize()
        return x + 1

    compiled = torch.compile(fn, backend="fuse_pass")
    compiled(torch.ones(4))
    log.clear()
    compiled(torch.ones(4))
    assert log == ["wait", "record"]


@DROPPING
@pytest.mark.parametrize(
    "wait",
    [
        lambda side, event: (event.record(side), event.synchronize()),
        lambda side, event: side.wait_event(side.record_event()),
        lambda side, event: side.record_event(event).synchronize(),
    ],
    ids=["record", "new_event", "given_event"],
)
def test_a_wait_for_an_event_that_the_graph_records_is_one_for_its_stream(wait):
    class Recording(Watched):
        def record_event(self, event=None):
            return event or torch.Event(device="cpu")

        def wait_event(self, event):
            pass

    waits, side, event = [], Recording(device="cpu"), torch.Event(device="cpu")
    side.act = lambda: waits.append(None)

    def fn(x):
        wait(side, event)
        return x + 1

    compiled = torch.compile(fn, backend="fuse_pass", fullgraph=True)
    compiled(torch.ones(4))
    waits.clear()
    compiled(torch.ones(4))
    assert waits


class Log(list):
    recorder = None  # the last stream to record an event


class Noting(torch.Stream):
    """Notes in `log` what it is asked to do, and for which stream or event."""

    def record_event(self, event=None):
        event = event or torch.Event(device="cpu")
        self.log.recorder = self
        self.log.append(("record", id(event)))
        return event

    def wait_event(self, event):
        self.log.append(("event", id(event)))

    def wait_stream(self, stream):
        self.log.append(("stream", id(stream)))


def two_streams():
    log, main, side = Log(), Noting(device="cpu"), Noting(device="cpu")
    main.log = side.log = log
    return log, main, side


def second_call(fn, log, backend="fuse_pass"):
    compiled = torch.compile(fn, backend=backend)
    compiled(torch.ones(4))
    log.clear()
    return compiled(torch.ones(4))


@DROPPING
@BACKENDS
def test_a_new_event_that_is_returned_is_recorded_in_each_call(how):
    log, _, side = two_streams()
    _, event = second_call(lambda x: (x + 1, side.record_event()), log, fuse_pass.FusedBackend(**how))
    assert log == [("record", id(event))]


@DROPPING
def test_a_new_event_is_recorded_before_the_next_graph_waits_for_it():
    log, main, side = two_streams()

    def fn(x):
        event, y = side.record_event(), x + 1
        torch._dynamo.graph_break()
        main.wait_event(event)
        return y * 2

    second_call(fn, log)
    assert log == [("record", log[0][1]), ("event", log[0][1])]


@DROPPING
def test_an_events_own_wait_behind_a_streams_record_waits_for_that_stream():
    (log, main, side), event = two_streams(), torch.Event(device="cpu")

    def fn(x):
        side.record_event(event)
        event.wait(main)
        return x + 1

    second_call(fn, log)
    assert log[0] == ("stream", id(side))


@DROPPING
@pytest.mark.parametrize("inside", ["record", "wait"])
def test_a_subgraphs_record_or_wait_comes_before_what_follows_the_subgraph(inside):
    (log, main, side), event = two_streams(), torch.Event(device="cpu")
    steps = [lambda: side.record_event(event), lambda: main.wait_event(event)]
    first, second = steps if inside == "record" else reversed(steps)

    def fn(x):
        main.wait_event(event)  # Dynamo cannot trace an event that a subgraph is the first to use
        y = checkpoint(lambda x: (first(), x + 1)[1], x, use_reentrant=False)
        second()
        return y

    second_call(fn, log)
    assert (("stream", id(side)) in log) == (inside == "record")


@DROPPING
def test_a_record_in_a_branch_that_is_not_taken_leaves_the_wait_for_the_last_one():
    (log, main, side), event = two_streams(), torch.Event(device="cpu")
    other = watched(lambda: None)

    def fn(x):
        other.wait_event(event)  # Dynamo cannot trace an event that a subgraph is the first to use
        side.wait_stream(other)
        y = torch.cond(x.sum() < 0, lambda x: (event.record(side), x + 1)[1], lambda x: x - 1, (x,))
        main.wait_event(event)
        return y

    second_call(fn, log)
    assert ("event", id(event)) in log


@DROPPING
def test_a_new_event_that_stays_in_the_graph_is_not_tied_to_the_first_calls_stream():
    log, main, side = two_streams()
    second_call(lambda x: (main.wait_event(side.record_event()), x + 1)[1], log)
    assert log == [("stream", id(side))]


@DROPPING
@pytest.mark.parametrize("again", [lambda s, e: s.record_event(e), lambda s, e: e.record(s)], ids=["stream", "event"])
def test_the_last_record_of_an_event_counts(again):
    (log, main, side), event, other = two_streams(), torch.Event(device="cpu"), Noting(device="cpu")
    other.log = log

    def fn(x):
        same = side.record_event(event)
        again(other, event)
        main.wait_event(same)
        return x + 1

    second_call(fn, log)
    assert log[0] == ("stream", id(other))
    assert log.recorder is other


@DROPPING
def test_a_subgraphs_copy_to_the_host_is_done_before_a_later_wait():
    stream, blocking = watched(lambda: None), []

    def fn(x):
        y = checkpoint(lambda x: (x + 1).to("cpu", torch.float64, non_blocking=True), x, use_reentrant=False)
        stream.synchronize()
        return y + 1

    def backend(module, inputs):
        compiled = fuse_pass.fused_backend(module, inputs)
        copies = module.wrap_body_0.graph.find_nodes(op="call_method", target="to")
        blocking.extend(not copy.kwargs["non_blocking"] for copy in copies)
        return compiled

    assert torch.compile(fn, backend=backend)(torch.ones(4)).tolist() == [3.0] * 4
    assert blocking == [True]


@DROPPING
def test_a_wait_that_cannot_be_restored_is_warned_of():
    stream = watched(lambda: None)

    def fn(x):
        stream.synchronize()
        return x + 1

    def backend(module, inputs):
        (wait,) = module.graph.find_nodes(op="call_method", target="synchronize")
        wait.args[0].target = lambda place: stream  # as if the graph made the stream itself
        module.recompile()
        return fuse_pass.fused_backend(module, inputs)

    with pytest.warns(FusePassWarning, match="drops a call of synchronize"):
        assert torch.compile(fn, backend=backend)(torch.ones(4)).tolist() == [2.0] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize(
    "wait",
    [
        lambda side, event: side.synchronize(),
        lambda side, event: event.synchronize(),
        lambda side, event: torch.cuda.current_stream().wait_stream(side),
        lambda side, event: torch.cuda.current_stream().wait_event(event),
        lambda side, event: torch.cuda.current_stream().wait_event(side.record_event()),
        lambda side, event: ((new := torch.cuda.Event()).record(side), new.synchronize()),
        lambda side, event: torch.cuda.synchronize(),
        lambda side, event: torch.accelerator.synchronize(),
    ],
    ids=["stream", "event", "wait_stream", "wait_event", "record_event", "record", "cuda", "accelerator"],
)
def test_a_slow_copy_on_another_stream_is_waited_for(wait, mode):
    side, event, x = torch.cuda.Stream(), torch.cuda.Event(), torch.zeros(2, 16, 12, 14, device="cuda")

    def fn(x):
        wait(side, event)
        return work(x)

    compiled = torch.compile(fn, backend="fuse_pass", mode=mode)
    for _ in range(4):
        arriving = torch.randn_like(x)
        torch.cuda.synchronize()
        with side:
            torch.cuda._sleep(CYCLES)
            x.copy_(arriving)
            event.record()
        torch.testing.assert_close(compiled(x), work(arriving), rtol=1e-4, atol=1e-4)


@DROPPING
@pytest.mark.gpu
@pytest.mark.parametrize("reads", [False, True], ids=["returned", "read_in_the_graph"])
@pytest.mark.parametrize(
    "copy",
    [
        lambda y, pinned: y.to("cpu", non_blocking=True),
        lambda y, pinned: y.to("cpu", y.dtype, True),
        lambda y, pinned: pinned.copy_(y, non_blocking=True),
    ],
    ids=["to", "positional", "copy_"],
)
def test_a_copy_to_the_host_is_done_after_the_wait(copy, reads):
    pinned = torch.zeros(2, 16, 12, 14, pin_memory=True)

    def fn(x):
        y = copy(work(x), pinned)
        torch.cuda.current_stream().synchronize()
        return y + 1 if reads else y

    compiled = torch.compile(fn, backend="fuse_pass")
    for _ in range(3):
        x = torch.randn_like(pinned, device="cuda")
        want = work(x).cpu() + reads
        torch.cuda._sleep(CYCLES)
        torch.testing.assert_close(compiled(x).clone(), want, rtol=1e-4, atol=1e-4)
