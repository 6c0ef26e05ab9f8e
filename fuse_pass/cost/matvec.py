"""This module says where our product of a few rows beats the library's, with the neighbours of both counted."""

import torch

from fuse_kernels import hardware
from fuse_kernels.codegen.matvec_tiling import SIDE_BY_SIDE
from fuse_kernels.codegen.tiling import WIDEST_RESIDENT
from fuse_kernels.ir.nodes import lanes_of
from fuse_kernels.op import Op
from fuse_patterns.fx.nodes import fake, is_view, numel
from fuse_patterns.matvec.region import ProductRegion
from fuse_patterns.region.grow import is_free
from fuse_patterns.region.loop_nests import elements, stride

from .model import BARRIER, Cost, Estimate


def estimate(region: ProductRegion, op: Op) -> Estimate:
    """A library call is a barrier already. It needs a gathered or converted weight written out in front of it."""
    floor = sum(elements(load) * fake(load.args[0]).itemsize for load in region.weights)
    written = [[step for step in product.steps if not is_view(step)] for product in region.products]
    copied = sum(numel(max(steps)) * fake(max(steps)).itemsize for steps in written if steps)
    neighbours = sum(not all(map(is_free, side)) for side in (region.front, region.behind))
    saving = Cost(BARRIER * copied, launches=len(region.products) - 1 + neighbours)
    return Estimate(floor, saving, drawback=_drawback(region, floor), no_kernel=op.no_kernel(region.device))


def _drawback(region: ProductRegion, weight_bytes: int) -> str | None:
    rows, terms = region.products[0].rows, region.products[0].terms
    saves_bytes = all(product.is_gathered or product.is_converted for product in region.products)
    if not isinstance(rows, int):
        return "its number of rows is symbolic, and our kernel would read the weight again for each"
    if rows > SIDE_BY_SIDE:
        return f"with over {SIDE_BY_SIDE} rows it needs the tensor cores, which the library uses"
    if not isinstance(terms, int) or terms > WIDEST_RESIDENT:
        return f"its rows are over {WIDEST_RESIDENT} wide, or of a symbolic width, so they would not stay in registers"
    if any(stride(load, lane) != 1 for load in region.weights for lane in lanes_of(load)):
        return "its weight is not stored by rows, so our kernel would have too few programs"
    if saves_bytes:
        return None
    limits = _measured_bytes(region.device)
    if rows > len(limits):
        return f"with {rows} row{'s' * (rows > 1)}, its speed beside this card's library has not been measured"
    if weight_bytes > limits[rows - 1]:
        return f"with {rows} rows and over {limits[rows - 1] / 2**20:g} MiB of weights, the library is faster"
    return None


def _measured_bytes(device: torch.device) -> tuple[float, ...]:
    """With no supported GPU, the report says what the best measured one would do."""
    cards = hardware.CARDS if hardware.unsupported(device) else [hardware.card(device)]
    return max(card.matvec_bytes for card in cards)
