"""C's types and constants, and the small helpers that a kernel is prefixed with if it uses them."""

import math
import re

from costmodel.graph.ir.dtypes import HALVES, bytes_of, is_float, numpy_dtype

_TYPES = {"float16": "_Float16", "bfloat16": "uint16_t", "float32": "float", "float64": "double", "bool": "uint8_t"}

# In a template, $T is the type, $N its short name, $M the signed and $U the unsigned integer type of the same shape,
# $F the suffix of its math functions, and $X the instruction set with registers that wide.
# They give NumPy's results where C's own operators would trap or be undefined.
_INTEGER = {
    "truncdiv": "$T truncdiv_$N($T a, $T b) { return !b ? 0 : b < 0 && b == ($T)-1 ? ($T)-($U)a : a / b; }",
    "truncmod": "$T truncmod_$N($T a, $T b) { return !b || (b < 0 && b == ($T)-1) ? 0 : a % b; }",
    "floordiv": "$T floordiv_$N($T a, $T b) { return truncdiv_$N(a, b) - (truncmod_$N(a, b) && (a < 0) != (b < 0)); }",
    "floormod": """$T floormod_$N($T a, $T b) {
  $T rest = truncmod_$N(a, b);
  return rest && (a < 0) != (b < 0) ? rest + b : rest;
}""",
    "shift_left": "$T shift_left_$N($T a, $T b) { return ($U)b < 8 * sizeof a ? ($T)((uint64_t)a << b) : 0; }",
    "shift_right": "$T shift_right_$N($T a, $T b) { return ($U)b < 8 * sizeof a ? a >> b : -(a < 0); }",
    "pow": """__attribute__((noinline)) $T pow_$N($T a, $T b) {
  if (b < 0 && a != 1 && a != ($T)-1) return 0;
  uint64_t result = 1, square = a;
  for ($U left = b; left; left >>= 1, square *= square) result *= left & 1 ? square : 1;
  return ($T)result;
}""",
}
_FLOAT = {
    "min": "$T min_$N($T a, $T b) { return a < b || a != a ? a : b; }",
    "max": "$T max_$N($T a, $T b) { return a > b || a != a ? a : b; }",
    "truncmod": "$T truncmod_$N($T a, $T b) { return __builtin_fmod$F(a, b); }",
    "floormod": """$T floormod_$N($T a, $T b) {
  $T rest = truncmod_$N(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}""",
    "floordiv": """$T floordiv_$N($T a, $T b) {
  $T rest = truncmod_$N(a, b);
  return b == 0 ? a / b : __builtin_nearbyint$F((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}""",
}
_SCALAR = {
    "min": "$T min_$N($T a, $T b) { return a < b ? a : b; }",
    "max": "$T max_$N($T a, $T b) { return a > b ? a : b; }",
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
    "min": "$T min_$N($T a, $T b) { return blend_$N(($M)(a < b) | ($M)(a != a), a, b); }",
    "max": "$T max_$N($T a, $T b) { return blend_$N(($M)(a > b) | ($M)(a != a), a, b); }",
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
HELPERS = ("splat", *_INTEGER, *_SCALAR, *_VECTOR)


def computed(dtype: str) -> str:
    """The type that arithmetic on `dtype` is done in."""
    return "float32" if dtype in HALVES else dtype


def stored_type(dtype: str) -> str:
    numpy_dtype(dtype)
    return _TYPES.get(dtype, f"{dtype}_t")


def wrapping(dtype: str) -> str:
    """The type in which C's arithmetic on integers of `dtype` wraps round."""
    return f"uint{8 * bytes_of(dtype)}"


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
            if helper == "splat":
                text = f"$T splat_$N({self.type(dtype)} x) {{ return ($T){{{', '.join('x' * lanes)}}}; }}"
            else:
                text = (_VECTOR if lanes > 1 else _SCALAR | (_FLOAT if is_float(dtype) else _INTEGER))[helper]
            for other in re.findall(r"(\w+)_\$N", text)[1:]:
                self.call(other, dtype, lanes)
            text = text.replace("$U", f"{wrapping(dtype)}_t").replace("$F", "f" * (dtype != "float64"))
            text = text.replace("$X", "__AVX512F__" if lanes * bytes_of(computed(dtype)) > 32 else "__AVX__")
            if "$M" in text:
                text = text.replace("$M", self.type(mask_of(dtype), lanes))
            kind = "static " if "noinline" in text else "static inline "
            self._helpers[name] = kind + text.replace("$T", self.type(dtype, lanes)).replace("$N", short)
        return f"{name}({', '.join(args)})"

    def paragraphs(self) -> list[str]:
        return ["\n".join(group.values()) for group in (self._types, self._helpers) if group]


def _short(dtype: str, lanes: int) -> str:
    return f"{computed(dtype)[0]}{8 * bytes_of(computed(dtype))}{f'x{lanes}' if lanes > 1 else ''}"
