"""The one table of scalar functions: type rule, NumPy twin, CUDA spelling and accuracy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from kgen.dtypes import GROUPS, INT64, Array, DType, convert, unsigned_like


class Rule(Enum):
    """How a function's operands and result are typed."""

    ARITHMETIC = auto()  # Integers stay integers, and bools count as 0 and 1.
    REAL = auto()  # Integers turn into floats.
    ROUNDING = auto()  # Leaves integers as they are.
    CHOICE = auto()  # The result is one of the operands, so it keeps their width.
    BITWISE = auto()  # Integers or bools, keeping their width.
    SHIFT = auto()  # Integers only.
    COMPARISON = auto()
    PREDICATE = auto()  # A question about a float.
    LOGIC = auto()
    BITS = auto()  # Counts or reinterprets the bits of one operand, and `gives` a type of its own.


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    arity: int
    rule: Rule
    numpy: Callable[..., Any]
    # An operator, or the name of a CUDA function or of a primitive. `{f}` is "f" on float32.
    cuda: str
    # The spelling on integers, where it differs.
    cuda_int: str | None = None
    # The most error, in units in the last place. 0 is correctly rounded.
    ulps: int = 0
    # Between these points the function is monotonic.
    turns: tuple[float, ...] = ()
    # Specs call it by name. The rest are operators, or the compiler's own.
    public: bool = True
    gives: DType | None = None

    def __repr__(self) -> str:
        return self.name


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.vectorize(function, otypes=[np.float64])(x).astype(x.dtype)


_erf, _erfc = _from_math(math.erf), _from_math(math.erfc)


def _minimum(a: Array, b: Array) -> Array:
    # NumPy picks either zero, by position. Here -0 is the smaller, as on the GPU.
    return np.where((a == b) & np.signbit(a), a, np.where(a == b, b, np.minimum(a, b)))


def _maximum(a: Array, b: Array) -> Array:
    return np.where((a == b) & np.signbit(a), b, np.where(a == b, a, np.maximum(a, b)))


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        # A scalar exponent of 0.5 would send NumPy to sqrt, which differs at -inf and -0.
        return np.asarray(np.float_power(base, exponent)).astype(base.dtype)
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


def _softplus(x: Array) -> Array:
    return np.asarray(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))


def _hardsigmoid(x: Array) -> Array:
    return np.asarray(np.clip(x + 3, 0, 6) / 6)


def _selu(x: Array) -> Array:
    return np.where(x > 0, 1.0507009873554805 * x, 1.7580993408473768 * np.expm1(x))


def _gelu_tanh(x: Array) -> Array:
    scale, cubic = np.longdouble("1.5957691216057307117598"), np.longdouble("0.044715")
    return np.asarray(np.maximum(x, -1000) * _sigmoid(scale * x * (1 + cubic * x * x)))


def _extended(function: Callable[..., Array]) -> Callable[..., Array]:
    """For a function whose tail would magnify the roundings inside it."""
    return lambda *args: np.asarray(function(*(x.astype(np.longdouble) for x in args))).astype(args[0].dtype)


def _least_corrected(b: Array, reciprocal: Array) -> Array:
    return np.where(np.abs(b) <= 2.0**126, np.abs(reciprocal) * 2.0**-100 + 2.0**-125, np.nan)


def _normal_reciprocal(b: Array) -> Array:
    return np.where(np.abs(b) <= 2.0**126, 1 / b, np.nan)


def _other_reciprocal(b: Array, nearest: Array) -> Array:
    error = 1 - b.astype(np.float64) * nearest
    return np.asarray(nearest.view(np.int32) + (error > 0) - (error < 0).astype(np.int32)).view(np.float32)


def _operator(
    name: str, arity: int, rule: Rule, numpy: Callable[..., Any], cuda: str, **more: Any
) -> Function:
    return Function(name, arity, rule, numpy, cuda, public=False, **more)


def _real(name: str, numpy: Callable[..., Any], cuda: str, ulps: int, *turns: float) -> Function:
    return Function(name, 1, Rule.REAL, numpy, cuda, ulps=ulps, turns=turns)


def _bitcasts(dtype: DType) -> list[Function]:
    """Between a float and the unsigned integer with its bits."""
    bits = unsigned_like(dtype)

    def to_bits(x: Array) -> Array:
        return convert(x, dtype).view(bits.numpy).astype(bits.computed.numpy)

    def from_bits(x: Array) -> Array:
        return x.astype(bits.numpy).view(dtype.numpy).astype(dtype.computed.numpy)

    return [
        _operator(name, 1, Rule.BITS, numpy, name, gives=gives.computed)
        for name, numpy, gives in (
            (f"bits_of_{dtype}", to_bits, bits),
            (f"{dtype}_from_bits", from_bits, dtype),
        )
    ]


_TABLE = [
    _operator("add", 2, Rule.ARITHMETIC, np.add, "+"),
    _operator("subtract", 2, Rule.ARITHMETIC, np.subtract, "-"),
    _operator("multiply", 2, Rule.ARITHMETIC, np.multiply, "*"),
    _operator("negative", 1, Rule.ARITHMETIC, np.negative, "-"),
    _operator("divide", 2, Rule.REAL, np.divide, "/"),
    _operator("floor_divide", 2, Rule.ARITHMETIC, np.floor_divide, "float_floor_divide",
              cuda_int="floor_divide"),
    _operator("remainder", 2, Rule.ARITHMETIC, np.remainder, "float_modulo", cuda_int="modulo"),
    _operator("power", 2, Rule.ARITHMETIC, _power, "pow{f}", cuda_int="integer_power", ulps=4),
    _operator("less", 2, Rule.COMPARISON, np.less, "<"),
    _operator("less_equal", 2, Rule.COMPARISON, np.less_equal, "<="),
    _operator("greater", 2, Rule.COMPARISON, np.greater, ">"),
    _operator("greater_equal", 2, Rule.COMPARISON, np.greater_equal, ">="),
    _operator("equal", 2, Rule.COMPARISON, np.equal, "=="),
    _operator("not_equal", 2, Rule.COMPARISON, np.not_equal, "!="),
    _operator("bitwise_and", 2, Rule.BITWISE, np.bitwise_and, "&"),
    _operator("bitwise_or", 2, Rule.BITWISE, np.bitwise_or, "|"),
    _operator("bitwise_xor", 2, Rule.BITWISE, np.bitwise_xor, "^"),
    _operator("invert", 1, Rule.BITWISE, np.invert, "~"),
    _operator("left_shift", 2, Rule.SHIFT, np.left_shift, "shift_left"),
    _operator("right_shift", 2, Rule.SHIFT, np.right_shift, "shift_right"),
    # && and || would compile to branches.
    _operator("logical_and", 2, Rule.LOGIC, np.logical_and, "&"),
    _operator("logical_or", 2, Rule.LOGIC, np.logical_or, "|"),
    _operator("logical_not", 1, Rule.LOGIC, np.logical_not, "!"),
    Function("where", 3, Rule.CHOICE, np.where, "?"),
    Function("minimum", 2, Rule.CHOICE, _minimum, "minimum", cuda_int="min"),
    Function("maximum", 2, Rule.CHOICE, _maximum, "maximum", cuda_int="max"),
    Function("abs", 1, Rule.ARITHMETIC, np.abs, "fabs{f}", cuda_int="magnitude", turns=(0,)),
    Function("sign", 1, Rule.ARITHMETIC, np.sign, "sign_of"),
    Function("floor", 1, Rule.ROUNDING, np.floor, "floor{f}"),
    Function("ceil", 1, Rule.ROUNDING, np.ceil, "ceil{f}"),
    Function("round", 1, Rule.ROUNDING, np.rint, "rint{f}"),
    Function("trunc", 1, Rule.ROUNDING, np.trunc, "trunc{f}"),
    Function("copysign", 2, Rule.REAL, np.copysign, "copysign{f}"),
    Function("stop_gradient", 1, Rule.CHOICE, np.asarray, "+"),
    Function("bitwise_count", 1, Rule.BITS, lambda x: np.bitwise_count(x).astype(np.int64), "bitwise_count",
             gives=INT64),
    *(function for dtype in GROUPS["floats"] for function in _bitcasts(dtype)),
    Function("isnan", 1, Rule.PREDICATE, np.isnan, "isnan"),
    Function("isinf", 1, Rule.PREDICATE, np.isinf, "isinf"),
    Function("isfinite", 1, Rule.PREDICATE, np.isfinite, "isfinite"),
    Function("arctan2", 2, Rule.REAL, np.arctan2, "atan2{f}", ulps=3),
    Function("hypot", 2, Rule.REAL, np.hypot, "hypot{f}", ulps=3),
    Function("logaddexp", 2, Rule.REAL, _extended(np.logaddexp), "logaddexp", ulps=5),
    _real("sqrt", np.sqrt, "sqrt{f}", 0, 0),
    _real("rsqrt", lambda x: 1 / np.sqrt(x), "rsqrt{f}", 2, -0.0, 0.0),
    _real("cbrt", np.cbrt, "cbrt{f}", 1),
    _real("exp", np.exp, "exp{f}", 2),
    _real("exp2", np.exp2, "exp2{f}", 2),
    _real("expm1", np.expm1, "expm1{f}", 1),
    _real("log", np.log, "log{f}", 1, 0),
    _real("log2", np.log2, "log2{f}", 1, 0),
    _real("log10", np.log10, "log10{f}", 2, 0),
    _real("log1p", np.log1p, "log1p{f}", 1, -1),
    _real("sin", np.sin, "sin{f}", 2),
    _real("cos", np.cos, "cos{f}", 2),
    _real("tan", np.tan, "tan{f}", 4),
    _real("arcsin", np.arcsin, "asin{f}", 2, -1, 1),
    _real("arccos", np.arccos, "acos{f}", 2, -1, 1),
    _real("arctan", np.arctan, "atan{f}", 2),
    _real("sinh", np.sinh, "sinh{f}", 3),
    _real("cosh", np.cosh, "cosh{f}", 3, 0),
    _real("tanh", np.tanh, "tanh{f}", 2),
    _real("arcsinh", np.arcsinh, "arcsinh", 4),
    _real("arccosh", np.arccosh, "arccosh", 4, 1),
    _real("arctanh", np.arctanh, "arctanh", 3, -1, 1),
    _real("erf", _erf, "erf{f}", 2),
    _real("erfc", _erfc, "complementary_erf", 7),
    _real("elu", lambda x: np.where(x > 0, x, np.expm1(x)), "elu", 1),
    _real("sigmoid", _sigmoid, "sigmoid", 4),
    _real("softplus", _softplus, "softplus", 4),
    _real("silu", lambda x: x * _sigmoid(x), "silu", 5, -1.2784645427610738, -1e4),
    _real("gelu", lambda x: x / 2 * _erfc(-x * math.sqrt(0.5)), "gelu", 8, -0.7517915246935645, -1e4),
    _real("gelu_tanh", _extended(_gelu_tanh), "gelu_tanh", 6, -0.7524614220710163),
    _real("mish", lambda x: np.maximum(x, -1000) * np.tanh(_softplus(x)), "mish", 5, -1.1924312145154952),
    _real("selu", _selu, "selu", 3),
    _real("hardsigmoid", _hardsigmoid, "hardsigmoid", 2),
    _real("hardswish", lambda x: np.maximum(x, -3) * _hardsigmoid(x), "hardswish", 3, -1.5),
    # What lowering turns the above into, where it can prove more.
    _operator("fma", 3, Rule.REAL, lambda a, b, c: a * b + c, "fma{f}"),
    _operator("in_range", 2, Rule.COMPARISON, lambda index, end: (index >= 0) & (index < end), "is_inside"),
    _operator("quotient", 2, Rule.SHIFT, np.floor_divide, "/"),
    _operator("residue", 2, Rule.SHIFT, np.remainder, "%"),
    _operator("small_left_shift", 2, Rule.SHIFT, np.left_shift, "<<"),
    _operator("small_right_shift", 2, Rule.SHIFT, np.right_shift, ">>"),
    _operator("wrapping_add", 2, Rule.SHIFT, np.add, "wrapping_add"),
    _operator("wrapping_subtract", 2, Rule.SHIFT, np.subtract, "wrapping_subtract"),
    _operator("wrapping_multiply", 2, Rule.SHIFT, np.multiply, "wrapping_multiply"),
    _operator("round_to_odd", 1, Rule.REAL, np.float32, "round_to_odd"),
    _operator("divide_data", 2, Rule.REAL, np.divide, "divide"),
    _operator("wide_reciprocal", 1, Rule.REAL, lambda b: 1 / np.float64(b) * (1 + 2**-52), "wide_reciprocal"),
    _operator("divide_by", 2, Rule.REAL, np.multiply, "divide_by"),
    _operator("least_corrected", 2, Rule.REAL, _least_corrected, "least_corrected"),
    _operator("divide_corrected", 4, Rule.REAL, lambda a, b, *_: a / b, "divide_corrected"),
    _operator("divide_or_doubt", 5, Rule.REAL, lambda a, b, *_: a / b, "divide_or_doubt"),
    _operator("normal_reciprocal", 1, Rule.REAL, _normal_reciprocal, "normal_reciprocal"),
    _operator("divide_rounded", 4, Rule.REAL, lambda a, b, *_: a / b, "divide_rounded"),
    _operator("other_reciprocal", 2, Rule.REAL, _other_reciprocal, "other_reciprocal"),
    _operator("stored_quotient", 4, Rule.REAL, lambda a, b, *_: a / b, "Quotient"),
    _operator("divide_small", 3, Rule.REAL, lambda a, b, _: a / b, "divide_small"),
    _operator("minimum_of_pairs", 2, Rule.CHOICE, np.minimum, "minimum_of_pairs"),
    _operator("maximum_of_pairs", 2, Rule.CHOICE, np.maximum, "maximum_of_pairs"),
]  # fmt: skip

FUNCTIONS = {function.name: function for function in _TABLE}

# Functions that are exactly a formula in the others, written as a user would write theirs.
# In these alone, `minimum` and `maximum` pass over a bound of None.
FORMULAS = {
    "identity": "lambda x: x",
    "square": "lambda x: x * x",
    "clip": "lambda x, min=None, max=None: minimum(maximum(x, min), max)",
    "relu": "lambda x: maximum(x, 0)",
    "relu6": "lambda x: minimum(maximum(x, 0), 6)",
    "leaky_relu": "lambda x, slope=0.01: where(x < 0, x * slope, x)",
}
