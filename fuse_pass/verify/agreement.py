"""Whether a result is as near to eager's as another order of summation would leave it."""

import torch
from torch import Tensor

TIMES_EAGERS_ERROR = 3
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
STEPS = 16  # of fp32, for an eager result that happens to be exact
NEAR_BYTES = 0.03  # the share that may differ a little: a key by a step of fp8, a scale in its last bits
FAR_BYTES = 0.001  # and by more: the scale of a token whose largest value was rounded the other way
NEAR_A_QUANTISER = 2**-6  # two steps of bf16


def equal(got: Tensor, want: Tensor) -> Tensor:
    """Compare element by element. A NaN equals a NaN."""
    return (got == want) | ((got != got) & (want != want))


def other_bits(got: Tensor, want: Tensor) -> str | None:
    """One NaN is as good as another."""
    differing = got.view(BITS[want.itemsize]) != want.view(BITS[want.itemsize])
    count = int((differing & ((got == got) | (want == want))).sum())
    return f"{count} of {want.numel()} values have other bits" if count else None


def beyond(got: Tensor, want: Tensor, near: Tensor) -> str | None:
    """Compare a whole graph's result, where roundings add up.

    `near` is a run that was checked site by site, and shows how far.
    """
    if got.is_complex():
        return beyond(*(torch.view_as_real(x.resolve_conj()) for x in (got, want, near)))
    if got.layout != torch.strided or not got.numel():
        return None
    if got.itemsize == 1 or not got.is_floating_point():
        count, explained = (int((x.view(BITS[x.itemsize]) != want.view(BITS[x.itemsize])).sum()) for x in (got, near))
        return f"{count} of its {got.numel()} values" if count > 4 + TIMES_EAGERS_ERROR * explained else None
    finite, step = want.isfinite() & near.isfinite(), torch.finfo(got.dtype).eps
    if wrong := int((finite & ~got.isfinite()).sum()):
        return f"{wrong} values are NaN or infinite"
    return _too_far(got.double() - want, want, near.double() - want, finite, max(4 * step, STEPS * 2**-23))


def difference(got: Tensor, want: Tensor, exact: Tensor | None, before: Tensor | None) -> str | None:
    """`exact` has no roundings, and so shows eager's own error. `before` is a cache without what was written."""
    if want.itemsize == 1:
        got, want = got.view(torch.uint8), want.view(torch.uint8)
        written = want.numel() if before is None else int((want != before.view(torch.uint8)).sum())
        gaps = (got - want)[got != want].view(torch.int8).int().abs()
        explained = len(gaps) <= 4 + NEAR_BYTES * written and (gaps > STEPS).sum() <= 3 + FAR_BYTES * written
        return None if explained else f"{len(gaps)} bytes, where it writes {written}"
    step = torch.finfo(torch.promote_types(want.dtype, torch.float32)).eps
    got, want, finite = got.double(), want.double(), want.isfinite()
    if wrong := int((~torch.isclose(got, want, equal_nan=True) & ~(finite & got.isfinite())).sum()):
        return f"{wrong} values are NaN or infinite in only one of them"
    return _too_far(got - want, want, NEAR_A_QUANTISER * want if exact is None else want - exact, finite, STEPS * step)


def _too_far(gaps: Tensor, want: Tensor, errors: Tensor, finite: Tensor, rounding: float) -> str | None:
    for order, name in ((2, "norm"), (torch.inf, "largest element")) if want.numel() else ():
        gap, size, error = (
            torch.linalg.vector_norm(part.double().where(finite, 0).nan_to_num(0, 0, 0), order).item()
            for part in (gaps, want, errors)
        )
        if gap > (allowed := TIMES_EAGERS_ERROR * error + rounding * size):
            return f"the {name} of the difference is {gap:.3g}, and rounding explains {allowed:.3g}"
    return None
