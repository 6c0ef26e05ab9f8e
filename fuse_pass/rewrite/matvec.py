"""Products with their neighbours become a call of the op matvec."""

from fuse_kernels.ops.matvec import Matvec
from fuse_pass.cost import matvec as costs
from fuse_pass.cost.model import Estimate
from fuse_patterns.matvec.region import ProductRegion

from .rows import RowOpSite


class MatvecSite(RowOpSite):
    can_merge = False
    kind = Matvec
    region: ProductRegion

    def estimate(self) -> Estimate | str:
        op = self.with_fake_tensors()
        return op.unsupported() or costs.estimate(self.region, op)
