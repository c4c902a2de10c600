"""The vector unit that a CPU target's `-mcpu`, `-mattr` and `-mtriple` promise."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple


class VectorUnit(NamedTuple):
    """Fields of `Hardware`."""

    vector_bytes: int
    vector_registers: int
    flops_per_cycle: float


_SSE, _AVX, _AVX2 = VectorUnit(16, 16, 8.0), VectorUnit(32, 16, 16.0), VectorUnit(32, 16, 32.0)
_AVX512, _NEON, _NEON32 = VectorUnit(64, 32, 64.0), VectorUnit(16, 32, 16.0), VectorUnit(16, 16, 8.0)
_X86 = {"sse2": _SSE, "avx": _AVX, "avx2": _AVX2, "avx512f": _AVX512}
"""Each extension implies those before it."""

_PROCESSORS = {
    "(skylake|mic|common)-avx512|skx|kn[lm]|(cascade|cooper|cannon|ice|tiger|rocket|nova)lake.*|.*rapids(-d)?"
    "|znver[4-9]|x86-64-v4": _AVX512,
    "core-avx2|core-[45]th-gen-avx.*|haswell|broadwell|skylake|.*lake(-s)?|gracemont|.*forest|grandridge|bdver4"
    "|znver[1-3]|x86-64-v3": _AVX2,
    "corei7-avx|core-avx-i|core-(2nd|3rd)-gen-avx|(sandy|ivy)bridge|bdver[1-3]|btver2": _AVX,
    "x86-64(-v2)?|nocona|core2|penryn|nehalem|corei7|westmere|atom.*|bonnell|slm|.*mont(-plus)?|btver1|k8.*|opteron.*"
    "|athlon(64.*|-fx)|amdfam10|barcelona|core-(2-duo|i7|aes).*": _SSE,
    "a64fx": VectorUnit(64, 32, 64.0),
    "neoverse-v1": VectorUnit(32, 32, 32.0),
    "cortex-a([5789]|1[257])": _NEON32,
    "cortex-[ax].*|neoverse-.*|apple-.*|thunderx.*|ampere.*|carmel|grace|kryo|tsv110": _NEON,
    "hexagonv[0-9]+": VectorUnit(128, 32, 64.0),
}
"""LLVM's names, with dashes for underscores. The first match counts."""


def vector_unit(options: Mapping[str, Any]) -> VectorUnit | None:
    """The vector unit that a target's options name; None if they do not say.

    >>> vector_unit({"mcpu": "skylake-avx512"}).vector_bytes, vector_unit({"mtriple": "aarch64-linux-gnu"}).vector_bytes
    (64, 16)
    """
    name, triple = str(options.get("mcpu") or options.get("march", "")).replace("_", "-"), options.get("mtriple", "")
    unit = next((unit for pattern, unit in _PROCESSORS.items() if re.fullmatch(pattern, name)), None)
    if re.match("arm(?!64)|thumb", triple):
        return _NEON32
    if triple.startswith(("aarch64", "arm64", "riscv")):
        unit = unit or _NEON
    for attribute in options.get("mattr", ()):
        feature = "avx512f" if attribute.startswith("+avx512") else attribute[1:]
        if attribute.startswith("+") and feature in _X86:
            unit = max(unit or _SSE, _X86[feature])
        elif attribute.startswith("-") and unit and feature in _X86:
            unit = min(unit, max((each for each in _X86.values() if each < _X86[feature]), default=_SSE))
        elif attribute in ("+neon", "+sve", "+sve2"):
            unit = unit or _NEON
    width = options.get("vector-width", 0) // 8  # of a scalable unit, in bits
    return VectorUnit(width, unit.vector_registers if unit else 32, float(width)) if width > 0 else unit
