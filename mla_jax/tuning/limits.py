"""How far a result may be from the right one, for `autotune` and `check`. See docs/numerics.md."""

from typing import NamedTuple


class Limits(NamedTuple):
    """Relative L2 errors of tokens."""

    overall: float  # the root mean square over the tokens
    worst: float

    def allows(self, errors: "Limits") -> bool:
        return errors.overall <= self.overall and errors.worst <= self.worst


EXACT = Limits(0, 0)  # It asks for equal bytes.
FLOAT32 = Limits(2e-5, 2e-5)
# Sums in another order move a few bfloat16 results by one step, or 4e-3.
HALF = Limits(5e-3, 5e-3)
HALF_LAYER = Limits(5e-3, 8e-3)
# A device may also round a tie the other way, and one changed code moves a whole token.
CODES = Limits(1e-2, 2e-2)
# One fp8 code on a tie may move its token by 2.5e-2, and in a long prompt some token has two.
FP8_CODES = Limits(1e-2, 5e-2)
# Where codes are made of what other codes gave, as an 8-bit q is, each tie moves some more of them.
STACKED_CODES = Limits(2e-2, 5e-2)
