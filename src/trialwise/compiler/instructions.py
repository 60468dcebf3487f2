"""Lowers expressions to SIMD instructions in LLVM IR, with one participant per lane.

exp and log are inline polynomials, since libm calls would be scalarized.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from trialwise.compiler import graph
from trialwise.compiler.graph import Expr
from trialwise.compiler.primitives import PRIMITIVES

# Cody-Waite split of ln 2. The high part has few bits, so its multiples are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = -2.1219444005469058e-4


@dataclass(frozen=True)
class Precision:
    dtype: type[np.floating[Any]]
    scalar: Any
    exp_term_count: int
    log_term_count: int
    min_exp_argument: float  # its exp is negligible beside 1, but not subnormal (slow)


SINGLE = Precision(
    np.float32, ir.FloatType(), exp_term_count=7, log_term_count=5, min_exp_argument=-40
)
DOUBLE = Precision(
    np.float64, ir.DoubleType(), exp_term_count=14, log_term_count=11, min_exp_argument=-200
)


class InstructionEmitter:
    def __init__(self, builder: Any, precision: Precision, lane_count: int) -> None:
        self.builder, self.precision, self.lane_count = builder, precision, lane_count
        self.limits = np.finfo(precision.dtype)
        self.floats = ir.VectorType(precision.scalar, lane_count)
        self.integers = ir.VectorType(ir.IntType(self.limits.bits), lane_count)

    def splat_float(self, value: float) -> Any:
        with np.errstate(over="ignore"):
            return self.floats([float(self.precision.dtype(value))] * self.lane_count)

    def lower_expressions(self, roots: Sequence[Expr], value_map: dict[Expr, Any]) -> list[Any]:
        """Emit the dependencies of `roots` that are not in `value_map`, and add them to it."""
        for expr in graph.topological_sort(roots):
            if expr in value_map:
                continue
            if expr.op == "const":
                value_map[expr] = self.splat_float(expr.payload)
            else:
                value_map[expr] = self.emit_primitive(
                    expr.op, *(value_map[arg] for arg in expr.args)
                )
        return [value_map[root] for root in roots]

    def emit_primitive(self, op: str, *values: Any) -> Any:
        args = [self.splat_float(v) if isinstance(v, int | float) else v for v in values]
        return PRIMITIVES[op].emit(self, *args)

    def emit_instruction(self, name: str, *args: Any) -> Any:
        return getattr(self.builder, name)(*args)

    def emit_arithmetic(self, name: str, *args: Any) -> Any:
        # Fast-math flags for FMA only: reassociation breaks the series, and NaN must propagate.
        return getattr(self.builder, name)(*args, flags=("contract", "nsz"))

    def emit_comparison(self, predicate: str, *args: Any) -> Any:
        return self.builder.fcmp_ordered(predicate, *args)

    def emit_extremum(self, predicate: str, *args: Any) -> Any:
        return self.builder.select(self.emit_comparison(predicate, *args), *args)

    def emit_intrinsic(self, name: str, x: Any) -> Any:
        module, full_name = (
            self.builder.module,
            f"llvm.{name}.v{self.lane_count}f{self.limits.bits}",
        )
        signature = ir.FunctionType(self.floats, [self.floats])
        declaration = module.globals.get(full_name) or ir.Function(module, signature, full_name)
        return self.builder.call(declaration, [x])

    def emit_exp(self, x: Any) -> Any:
        low, high = (self.limits.minexp + 1) * math.log(2), (self.limits.maxexp - 1) * math.log(2)
        value = self.emit_primitive(
            "where", self.emit_primitive("lt", x, low), 0, self._emit_range_reduced_exp(x)
        )
        return self.emit_primitive("where", self.emit_primitive("lt", high, x), math.inf, value)

    def emit_exp_nonpositive(self, x: Any) -> Any:
        return self._emit_range_reduced_exp(
            self.emit_primitive("max", self.precision.min_exp_argument, x)
        )

    def _emit_range_reduced_exp(self, x: Any) -> Any:
        """2^k exp(r), where x = k ln 2 + r."""
        builder, apply, mantissa = self.builder, self.emit_primitive, int(self.limits.nmant)
        # Adding this rounds to an integer, and leaves k's biased exponent in the low bits.
        shift = 1.5 * 2**mantissa + self.limits.maxexp - 1
        shifted = apply("add", apply("mul", x, 1 / math.log(2)), shift)
        k = apply("sub", shifted, shift)
        r = apply("sub", apply("sub", x, apply("mul", k, _LN2_HIGH)), apply("mul", k, _LN2_LOW))
        power = builder.shl(builder.bitcast(shifted, self.integers), self._splat_integer(mantissa))
        series = self._emit_polynomial(
            r, [1 / math.factorial(n) for n in range(self.precision.exp_term_count)]
        )
        return apply("mul", series, builder.bitcast(power, self.floats))

    def emit_log(self, x: Any) -> Any:
        """k ln 2 + 2 artanh((m - 1) / (m + 1)), where x = 2^k m and m is near 1."""
        builder, apply, mantissa = (
            self.builder,
            self.emit_primitive,
            self._splat_integer(int(self.limits.nmant)),
        )
        bits = builder.bitcast(x, self.integers)
        min_mantissa_bits = builder.bitcast(self.splat_float(math.sqrt(0.5)), self.integers)
        k = builder.ashr(builder.sub(bits, min_mantissa_bits), mantissa)
        m = builder.bitcast(builder.sub(bits, builder.shl(k, mantissa)), self.floats)
        s = apply("div", apply("sub", m, 1), apply("add", m, 1))
        coefficients = [2 / (2 * n + 1) for n in range(self.precision.log_term_count)]
        series = apply("mul", s, self._emit_polynomial(apply("mul", s, s), coefficients))
        value = apply("add", apply("mul", builder.sitofp(k, self.floats), math.log(2)), series)
        value = apply("where", apply("lt", x, math.inf), value, x)
        at_most_zero = apply("where", apply("eq", x, 0), -math.inf, math.nan)
        return apply("where", apply("le", x, 0), at_most_zero, value)

    def emit_log1p(self, x: Any) -> Any:
        """log(1 + x), with a first-order correction for the rounding error of 1 + x."""
        apply, rounded = self.emit_primitive, self.emit_primitive("add", x, 1)
        correction = apply("div", apply("sub", x, apply("sub", rounded, 1)), rounded)
        is_small = apply("lt", apply("abs", x), 1)
        return apply("add", self.emit_log(rounded), apply("where", is_small, correction, 0))

    def _emit_polynomial(self, x: Any, coefficients: Sequence[float]) -> Any:
        """Estrin's scheme, which has a shorter dependency chain than Horner's."""
        terms: list[Any] = list(coefficients)
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            joined = [
                self.emit_primitive("add", self.emit_primitive("mul", high, x), low)
                for low, high in pairs
            ]
            terms, x = joined + terms[2 * len(joined) :], self.emit_primitive("mul", x, x)
        return terms[0]

    def _splat_integer(self, value: int) -> Any:
        return self.integers([value] * self.lane_count)
