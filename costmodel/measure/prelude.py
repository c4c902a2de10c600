"""C's types and constants, and the small helpers that a kernel is prefixed with if it uses them."""

import math

from costmodel.graph.evaluate import HALVES, numpy_dtype
from costmodel.graph.expr import bytes_of, is_float

_TYPES = {"float16": "_Float16", "bfloat16": "uint16_t", "float32": "float", "float64": "double", "bool": "uint8_t"}

# In a template, $T is the type, $N its short name, $M the integer type of the same shape, and $X the
# instruction set with registers that wide.
_SCALAR = {
    "min": "$T min_$N($T a, $T b) { return a < b ? a : b; }",
    "max": "$T max_$N($T a, $T b) { return a > b ? a : b; }",
    "floordiv": "$T floordiv_$N($T a, $T b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }",
    "floormod": "$T floormod_$N($T a, $T b) { return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0); }",
    "widen": """float widen_$N(uint16_t bfloat) {
  union { uint32_t bits; float value; } x = {(uint32_t)bfloat << 16};
  return x.value;
}""",
    "narrow": """uint16_t narrow_$N(float value) {
  union { float value; uint32_t bits; } x = {value};
  return value != value ? 0x7fc0 : (x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16;
}""",
}
_VECTOR = {
    "keep": """$T keep_$N($T x) {
#if defined($X) && !defined(__clang__)
  __asm__("" : "+v"(x)); /* Or gcc loads it again for each multiply-add. */
#endif
  return x;
}""",
    "blend": "$T blend_$N($M mask, $T a, $T b) { return ($T)((mask & ($M)a) | (~mask & ($M)b)); }",
    "min": "$T min_$N($T a, $T b) { return blend_$N(($M)(a < b), a, b); }",
    "max": "$T max_$N($T a, $T b) { return blend_$N(($M)(a > b), a, b); }",
    "exp": """$T exp_$N($T x) {
  /* e^x = 2^n e^r, with n = round(x / ln 2). Two factors make 2^n, so that it can overflow and underflow. */
  x = min_$N(splat_$N(89.0f), max_$N(splat_$N(-104.0f), x));
  $T shifted = x * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f;
  $T r = x - n * 0.693145752f - n * 1.42860677e-6f;
  $T series = r * (1.0f / 720) + 1.0f / 120;
  series = ((((series * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
  $M power = ($M)shifted - 0x4b400000, half = power >> 1;
  return series * ($T)((half + 127) << 23) * ($T)((power - half + 127) << 23);
}""",
}
HELPERS = ("splat", *_SCALAR, *_VECTOR)
_NEEDS = {"min": ["blend"], "max": ["blend"], "exp": ["splat", "min", "max"]}


def computed(dtype: str) -> str:
    """The type that arithmetic on `dtype` is done in."""
    return "float32" if dtype in HALVES else dtype


def stored_type(dtype: str) -> str:
    numpy_dtype(dtype)
    return _TYPES.get(dtype, f"{dtype}_t")


def mask_of(dtype: str) -> str:
    return f"int{8 * bytes_of(computed(dtype))}"


def literal(value: float, dtype: str) -> str:
    if is_float(dtype):
        suffix = "" if dtype == "float64" else "f"
        if math.isnan(value):
            return f'__builtin_nan{suffix}("")'
        if math.isinf(value) or (suffix and abs(value) > 3.4028235677973362e38):
            return f"({'-' * (value < 0)}__builtin_inf{suffix}())"
        text = f"{float(value)!r}{suffix}"
    elif value == -(2**63):
        return "INT64_MIN"
    else:
        text = f"{value}{'u' * (value >= 2**63)}"
        text = text if dtype == "bool" or (dtype == "int32" and value > -(2**31)) else f"({stored_type(dtype)}){text}"
    return f"({text})" if text[0] in "-(" else text


class Prelude:
    """Collects the definitions that a kernel needs, each after those that it uses."""

    def __init__(self) -> None:
        self._types: dict[str, str] = {}
        self._helpers: dict[str, str] = {}

    def type(self, dtype: str, lanes: int = 1) -> str:
        scalar, size = stored_type(computed(dtype)), bytes_of(computed(dtype))
        if lanes == 1:
            return scalar
        name = _short(dtype, lanes)
        self._types[name] = f"typedef {scalar} {name} __attribute__((vector_size({size * lanes}), aligned({size})));"
        return name

    def call(self, helper: str, dtype: str, lanes: int, *args: str) -> str:
        short = _short(dtype, lanes)
        if (name := f"{helper}_{short}") not in self._helpers:
            for other in _NEEDS.get(helper, ()) if lanes > 1 else ():
                self.call(other, dtype, lanes)
            if helper == "splat":
                text = f"$T splat_$N({self.type(dtype)} x) {{ return ($T){{{', '.join('x' * lanes)}}}; }}"
            else:
                text = (_VECTOR if lanes > 1 else _SCALAR)[helper]
            text = text.replace("$X", "__AVX512F__" if lanes * bytes_of(computed(dtype)) > 32 else "__AVX__")
            if "$M" in text:
                text = text.replace("$M", self.type(mask_of(dtype), lanes))
            self._helpers[name] = "static inline " + text.replace("$T", self.type(dtype, lanes)).replace("$N", short)
        return f"{name}({', '.join(args)})"

    def paragraphs(self) -> list[str]:
        return ["\n".join(group.values()) for group in (self._types, self._helpers) if group]


def _short(dtype: str, lanes: int) -> str:
    return f"{computed(dtype)[0]}{8 * bytes_of(computed(dtype))}{f'x{lanes}' if lanes > 1 else ''}"
