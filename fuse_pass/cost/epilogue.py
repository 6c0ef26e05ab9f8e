"""Where the library's product with a GELU in its epilogue beats a product and a kernel of Inductor's."""

import torch
from torch.fx import Node

from fuse_kernels import hardware
from fuse_kernels.sizes import is_dense, same, starts_at_a_vector
from fuse_patterns.fx.nodes import aten, fake, is_generated, numel, readers
from fuse_patterns.matchers.gelu import GeluProduct, Joined
from fuse_patterns.matvec.products import factors

from .barriers import reorders
from .model import BARRIER, LAUNCH, Cost, Estimate

VECTOR = 8  # elements in 16 bytes. On other widths the library has slow kernels, and Inductor pads the product.
TRUSTED = 0.5  # This share of the saved bytes counts against a split, since the epilogue takes time too.


def estimate(found: GeluProduct, joined: Joined | None) -> Estimate:
    result = fake(found.result)
    floor = numel(found.result) * result.itemsize
    drawback = _misfit(found, joined) or (joined and _split_loses(found, joined)) or _unmeasured(result.device)
    saving = Cost(BARRIER * floor, launches=1)
    return Estimate(floor, saving, drawback=drawback, no_kernel=hardware.unsupported(result.device))


def runs_anyway(result: Node) -> str | None:
    """Return why a kernel would still pass over the GELU's result, so that the epilogue saves nothing."""
    following = list(readers(result, reorders))
    if any(node.target is aten.cat.default for node in following):
        return "its GELU writes straight into a cat, which the library cannot"
    if any(map(is_generated, following)):
        return "its GELU shares the kernel of the step behind it, which would still run"
    return None


def _misfit(found: GeluProduct, joined: Joined | None) -> str | None:
    if not is_dense(bias := fake(found.bias), range(bias.ndim)):
        return "its bias is not contiguous, so torch would run the GELU as a kernel of its own"
    weights = [factors(site.product)[1] for site in (found, joined) if site]
    widths = [width for weight in weights for width in fake(weight).shape]
    widths += [fake(joined.other).shape[-1]] if joined else []
    matrices = [fake(node) for node in (factors(found.product)[0], *weights)]
    widths += [stride for matrix in matrices for stride in matrix.stride() if not same(stride, 1)]
    aligned = all(map(starts_at_a_vector, (bias, *matrices)))
    if not (aligned and all(same(width % VECTOR, 0) for width in widths)):
        return "its operands' rows are not known to start at multiples of 16 bytes, as the library's fast kernels need"
    return None


def _split_loses(found: GeluProduct, joined: Joined) -> str | None:
    """The GELU alone gains at every measured size. A second product in two parts stores a partial sum between them."""
    elements = TRUSTED * (numel(found.result) + numel(joined.other)) - numel(joined.product)
    if BARRIER * elements * fake(found.result).itemsize > LAUNCH:
        return None
    return "its GELU writes straight into a cat, and at this size a second product in two parts would cost more"


def _unmeasured(device: torch.device) -> str | None:
    """With no supported GPU, the report says what the measured one would do."""
    card = hardware.MEASURED if hardware.unsupported(device) else hardware.card(device)
    return None if card.gelu_epilogue else "the speed of this card's library with a GELU has not been measured"
