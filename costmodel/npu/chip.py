"""The memories of an NPU, and the share of them and of its cores that a kernel may use."""

import math
from dataclasses import dataclass
from fractions import Fraction

from costmodel.hardware.description import Hardware
from costmodel.hardware.machines import load_hardware
from costmodel.support import config
from costmodel.support.errors import CostModelError

CUBE_SCOPES = ("L0A", "L0B", "L0C")
"""The memories that hold the cube unit's two operands and its result."""
ON_CHIP_SCOPES = ("UB", "L1", *CUBE_SCOPES)
"""UB is the vector unit's buffer, and L1 stages operands for the cube unit."""
FEATURE_NAMES = tuple(f"{scope.lower()}_{size}_peak" for size in ("plain", "aligned") for scope in ON_CHIP_SCOPES)
"""The columns of the feature set `on_chip`."""
SCOPES = ("GM", *ON_CHIP_SCOPES)
"""Every memory, in the order of results. GM is main memory, which has no limit."""


def level_of(scope: str) -> int:
    """The level of the tiles that a scope holds."""
    return 0 if scope in CUBE_SCOPES else 1


@dataclass(frozen=True)
class Chip:
    """An NPU, with the budget that a tiling may use.

    Attributes:
        hardware: A description of the kind `npu`.
        ratio: The share of each memory that one tile may fill. A half leaves room for double buffering.
        core_limit: The most cores to use. As in AKG, a limit below 1 means one core.
        test_ub: Whether UB is among the scopes that decide the fit of a cube band.
    """

    hardware: Hardware
    ratio: float = 0.5
    core_limit: int | None = None
    test_ub: bool = False

    def __post_init__(self) -> None:
        if self.hardware.kind != "npu" or not self.hardware.ub_bytes:
            chips = [name for name in config.shipped("hardware") if load_hardware(name).kind == "npu"]
            raise CostModelError(
                f"{self.hardware.name!r} has no explicit on-chip memory to tile for. Choose from {', '.join(chips)}, "
                'or give a file with kind = "npu" and ub_bytes.'
            )
        if not 0 < self.ratio <= 1:
            raise CostModelError(f"The memory ratio is {self.ratio}. Give a number above 0 and at most 1.")

    @property
    def cores(self) -> int:
        """The number of usable cores."""
        if self.core_limit is None:
            return self.hardware.cores
        return max(min(self.hardware.cores, self.core_limit), 1)

    def budget(self, scope: str) -> int:
        """The bytes of an on-chip scope that a tile may fill."""
        capacity: int = getattr(self.hardware, f"{scope.lower()}_bytes")
        return math.floor(capacity * Fraction(str(self.ratio)))

    def alignment(self, element_bytes: int) -> int:
        """The number of elements in one alignment unit, which AKG calls a block."""
        return ceil_div(self.hardware.block_bytes, element_bytes)


def ceil_div(dividend: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return -(-dividend // divisor)
