"""What a convolution saves in another form, and which forms the library is known to run well."""

import math
from collections.abc import Iterable

from fuse_kernels import hardware
from fuse_kernels.ops.narrow_convolution import MOST_COLUMNS, POSITIONS, columns, tiling
from fuse_kernels.sizes import Size, channels_last, hint, is_dense, plain
from fuse_pass.rewrite.convolution.form import Form
from fuse_patterns.convolution.found import Found
from fuse_patterns.fx.nodes import escapes, fake, has_bias, is_generated, memory_of, numel, readers, source

from .model import BARRIER, LAUNCH, Cost, Estimate

TRUSTED = 0.5  # This share of the saved arithmetic counts, since the library may take a worse kernel for the new shape.
WIDENING_SAVES = 1 / 3  # of the time, where the library has a slow kernel for a width
NARROW_SAVES = 3  # passes over the input, at memory speed
MOST_EXTRA = 1 / 16  # of its results may be cut off, since a narrow convolution takes far longer than its arithmetic
SLOW_INPUTS, SLOW_TAPS = range(48, 97), 27  # The library's slow kernel for a width comes only with these.
LARGE_FRAME = 2**16  # positions, from which the library's own padding can slow a 3-D convolution by up to 30%
LEAST_FILLED = 0.6  # of the positions in our kernel's tiles must give a result
# A summed filter is rounded once more. In every layer of a VAE that adds 14% to its error, where 10% is the bound.
LAYERS_FOR_A_ROUNDING = 3
ROUNDS_TOO_OFTEN = "its summed filter would be rounded again, which only the third of the layers that gain most may be"
TOO_SMALL = "it is so small that folding the filter at each call costs more than it saves"


def _card(found: Found) -> hardware.Card:
    """With no card, a site takes the form that it has on the measured one."""
    device = fake(found.convolution).device
    return hardware.MEASURED if hardware.unsupported(device) else hardware.card(device)


def transposes_well(found: Found, form: Form) -> bool:
    """A transposed convolution saves nothing if the library multiplies the zeros between its inputs."""
    weight = fake(found.convolution.args[1])
    aligned = all(hint(width) >= 64 and hint(width) % 32 == 0 for width in weight.shape[:2])
    doubles = [fold.phases for fold in form.asked] == [2, 2]
    return _card(found).skips_inserted_zeros and weight.itemsize == 2 and aligned and doubles


def idle_channels(found: Found, form: Form) -> int:
    """Return how many outputs the filter needs more, for the library to take a fast kernel."""
    weight = fake(found.convolution.args[1])
    is_slow = hint(weight.shape[1]) in SLOW_INPUTS and math.prod(fold.taps for fold in form.folds) >= SLOW_TAPS
    if len(form.asked) < 3 or weight.itemsize != 2 or form.groups > 1 or not is_slow:
        return 0
    if form.phases > 1 or form.repeats or not isinstance(width := weight.shape[0], int):
        return 0
    return dict(_card(found).wider_filters).get(width, width) - width


def is_narrow(found: Found, form: Form) -> bool:
    """Return whether it is of the kind that our kernel is for: deep, with few outputs, and with inputs read often."""
    weight = fake(found.convolution.args[1])
    outputs, channels = map(plain, weight.shape[:2])
    if not (isinstance(outputs, int) and isinstance(channels, int)) or form.phases > 1 or form.groups > 1:
        return False
    fits = weight.itemsize == 2 and all(fold.axis.stride == fold.axis.dilation == 1 for fold in form.asked)
    fits &= form.asked[-1].taps > 1 and not form.asked[-1].is_shortened and columns(weight) <= MOST_COLUMNS
    return fits and outputs <= 8 and channels >= 64 and channels % 8 == 0


def _product(sizes: Iterable[Size]) -> int:
    return math.prod(map(hint, sizes))


def estimate(found: Found, form: Form, rounds_too_often: bool) -> Estimate:
    old = found.convolution
    result, weight = fake(old), fake(old.args[1])
    samples, channels = found.input.shape[:2]
    outputs = _product([samples, weight.shape[0], form.phases, *(fold.outputs for fold in form.folds)])
    taps = math.prod(fold.taps for fold in form.folds)
    products = numel(old) * _product(weight.shape[1:]), outputs * hint(weight.shape[1]) * taps
    saved = products[0] - products[1]
    flops = 2 * (min(TRUSTED * saved, saved / TRUSTED) + WIDENING_SAVES * products[1] * bool(form.idle_channels))

    inputs = _product([samples, channels, *(fold.inputs for fold in form.folds)])
    elements, launches = _input_saving(found, form, inputs)
    elements += NARROW_SAVES * inputs * form.narrow
    joins_a_kernel = has_bias(old) or all(map(is_generated, readers(old)))
    if form.interleaves or form.frames or ((form.repeats or form.is_cut_out) and (escapes(old) or not joins_a_kernel)):
        elements, launches = elements - BARRIER * outputs, launches - 1
    filters = _product(weight.shape[:2]) * taps * form.phases
    if filters > numel(old.args[1]):  # type: ignore[arg-type]
        elements -= BARRIER * filters
    if form.idle_channels:
        elements -= outputs * form.idle_channels // hint(weight.shape[0])
    if form.idle_channels or form.phases > 1 or taps < _product(weight.shape[2:]):
        launches -= is_dense(weight, channels_last(weight.ndim))  # Any other is copied at each call already.

    floor = (numel(source(old)) + numel(old)) * result.itemsize
    gain = Cost(elements * result.itemsize, flops).work + LAUNCH * launches
    drawback = _drawback(found, form, outputs) or (
        TOO_SMALL if gain <= 0 else ROUNDS_TOO_OFTEN if rounds_too_often else None
    )
    return Estimate(floor, Cost(max(gain, 0)), drawback=drawback, no_kernel=hardware.unsupported(result.device))


def _input_saving(found: Found, form: Form, inputs: int) -> tuple[int, int]:
    """Return the elements that no longer go through memory in front of the convolution, and the launches."""
    old, small = found.convolution, memory_of(found.input.node)
    if found.nodes == {old}:  # Without some taps, its own padding may be uneven, and need a copy.
        return (-BARRIER * inputs, -1) if form.pads else (0, 0)
    shrunk = BARRIER * (numel(source(old)) - inputs)
    computed = is_generated(small) or has_bias(small)
    if found.dtypes or form.pads or (computed and {*readers(small)} <= found.nodes):
        return shrunk, 0  # A kernel still runs there.
    return shrunk + BARRIER * inputs, 1


def _filled(form: Form) -> float:
    rows, length = [1, *(hint(fold.outputs) for fold in form.asked)][-2:]
    _, tiles = tiling(rows, length, form.asked[-1].taps)
    return rows * length / (POSITIONS * math.prod(tiles))


def _drawback(found: Found, form: Form, outputs: int) -> str | None:
    old = found.convolution
    if form.computes_extra_results and outputs > (1 + MOST_EXTRA) * numel(old):
        return "too many of its results would be cut off"
    if form.transposed and not transposes_well(found, form):
        return "only a transposed convolution can take this upsampling in, and that is not known to be fast here"
    width = hint(fake(old).shape[1])
    if form.narrow and (outputs < _card(found).narrow_from * width or _filled(form) < LEAST_FILLED):
        return "our kernel for few outputs is not known to beat the library at this size on this card"
    if len(form.asked) == 3 and form.phases == 1 and not form.narrow and _product(fake(old).shape[3:]) >= LARGE_FRAME:
        frames, *planes = (fold.own > fold.axis.own for fold in form.folds)
        if frames or (any(planes) and width <= 128):
            return "on frames so large, the library is slower with a padding of its own"
    if form.interleaves and form.groups > 1:
        return "with the upsampling folded in, its groups would take a slow kernel"
    if form.interleaves and numel(old) > numel(source(old)):
        return "its result is larger than the enlarged tensor, so interleaving it would take more memory"
    if form.idle_channels and old is max(old.graph.find_nodes(op="call_function", target=old.target)):
        return "it is the graph's last convolution, where a wider result would raise the peak memory"
    return None
