"""Our fusions, in the order in which the driver runs them. A larger pattern stands before the parts that it has."""

from .attention import ATTENTIONS
from .attention_masks import SHARED_MASKS
from .convolution import CONVOLUTIONS
from .convolution_pieces import PIECES
from .counters import COUNTERS
from .depthwise import DEPTHWISE
from .epilogue import EPILOGUES
from .joined_products import JOINED_PRODUCTS
from .matvec import MATVECS
from .norm_act import NORM_ACT
from .qk_norm_rope import ROTATED, UNROTATED
from .residual_stream import DISABLED_CORES, RESIDUAL_STREAM
from .trilinear import TRILINEAR
from .upsample import UPSAMPLE

FUSIONS = (
    ATTENTIONS,
    PIECES,
    DEPTHWISE,
    CONVOLUTIONS,
    NORM_ACT,
    ROTATED,
    UNROTATED,
    DISABLED_CORES,
    MATVECS,
    EPILOGUES,
    RESIDUAL_STREAM,
    JOINED_PRODUCTS,
    SHARED_MASKS,
    COUNTERS,
    UPSAMPLE,
    TRILINEAR,
)
