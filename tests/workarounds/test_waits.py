"""A function with a wait that a compiled graph would lose runs in Python. What it calls is still compiled."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fuse_pass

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


@pytest.mark.many
@BACKENDS
@pytest.mark.parametrize("wait", [lambda s: s.synchronize(), lambda s: s.wait_stream(s)], ids=["host", "stream"])
def test_what_arrives_during_a_wait_is_read(wait, how):
    x, arriving = torch.zeros(2, 16, 6, 5), torch.randn(2, 16, 6, 5)
    memory, values, waits = x.numpy(), arriving.numpy(), []
    stream = watched(lambda: waits.append(memory.__setitem__(..., values)))

    def fn(x):
        wait(stream)
        return work(x)

    compiled = torch.compile(fn, backend=fuse_pass.FusedBackend(**how))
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

    compiled = torch.compile(fn, backend=fuse_pass.FusedBackend(**how))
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


@DROPPING
def test_records_and_waits_keep_the_programs_order():
    log = []

    class Noting(torch.Stream):
        def record_event(self, event=None):
            log.append(("record", event := torch.Event(device="cpu")))
            return event

        def wait_event(self, event):
            log.append(("wait", event))

    main, side = Noting(device="cpu"), Noting(device="cpu")

    def fn(x):
        main.wait_event(event := side.record_event())
        return x + 1, event

    compiled = torch.compile(fn, backend="fuse_pass")
    first = compiled(torch.ones(4))[1]
    log.clear()
    second = compiled(torch.ones(4))[1]
    assert log == [("record", second), ("wait", second)]
    assert second is not first


@DROPPING
def test_the_report_and_explain_say_so():
    stream, x = watched(lambda: None), torch.randn(2, 16, 6, 5)

    def fn(x):
        stream.synchronize()
        return work(x)

    explained = fuse_pass.explain(fn, x)
    with fuse_pass.record() as report:
        torch.compile(fn, backend="fuse_pass")(x)
    for each in (report, explained):
        assert "a function runs in Python, since its call of synchronize would not hold" in str(each)
        assert each.found == {"norm_act": 1}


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
