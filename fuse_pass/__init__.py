"""A `torch.compile` backend that rewrites unchanged models to fused Triton kernels."""

from ._torch.workarounds import import_side_effects

with import_side_effects.without_side_effects():
    from ._torch import dynamo
    from .backend import FusedBackend, fused_backend
    from .cost.model import Cost
    from .faults import FusePassWarning
    from .fusion import Declined, Fusion
    from .inductor_pass import inductor_config
    from .report.entries import Report
    from .report.recording import record
    from .rewrite.traced import Match
    from .tools.compare import compare, compare_with
    from .tools.explain import explain

__version__ = "0.1.0"
__all__ = [
    "Cost",
    "Declined",
    "FusePassWarning",
    "FusedBackend",
    "Fusion",
    "Match",
    "Report",
    "__version__",
    "compare",
    "compare_with",
    "explain",
    "fused_backend",
    "inductor_config",
    "record",
]

dynamo.register_backend("fuse_pass", fused_backend)
