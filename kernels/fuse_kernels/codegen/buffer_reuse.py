"""Which results can take the memory of an input that nothing needs afterwards."""

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from fuse_kernels.ir.nodes import LoopNest
from fuse_kernels.sizes import is_dense_in_any_order, same

from .memory import address
from .tiling import Tiling


def overwritten(
    nests: Sequence[LoopNest], tilings: Sequence[Tiling], tensors: Mapping[str, Tensor], spare: Collection[str]
) -> dict[str, str]:
    """Give some results one of the `spare` inputs, each element of which is read only by the program
    that writes there.
    """

    def fits(result: str, given: str) -> bool:
        new, old = tensors[result], tensors[given]
        if new.dtype != old.dtype or not same(new.numel(), old.numel()) or not is_dense_in_any_order(old):
            return False
        for nest, tiling in zip(nests, tilings, strict=True):
            read = {address(old, load.args[1:]) for load in nest.loads if load.args[0] == given}
            written = {address(new, store.index) for store in nest.stores if store.tensor == result}
            if read != written or (read and tiling.chunks == "looped"):
                return False
        return True

    chosen: dict[str, str] = {}
    for result in dict.fromkeys(str(store.tensor) for nest in nests for store in nest.stores):
        if given := next((name for name in spare if name not in chosen.values() and fits(result, name)), None):
            chosen[result] = given
    return chosen
