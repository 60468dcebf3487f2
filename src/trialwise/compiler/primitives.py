"""The operations of the expression graph, each with its constant folding, code and derivative."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Primitive:
    """`evaluate(*arguments)` folds constants, and `emit(emitter, *arguments)` emits LLVM IR.

    `derivative(result, *arguments, *tangents)` is the forward-mode rule, on expressions. It is
    None for an operation with a Boolean result.
    """

    evaluate: Callable[..., Any]
    emit: Callable[..., Any]
    derivative: Callable[..., Any] | None = None


def _emit(method_name: str, *leading_arguments: str) -> Callable[..., Any]:
    return lambda emitter, *values: getattr(emitter, method_name)(*leading_arguments, *values)


PRIMITIVES = {
    "add": Primitive(np.add, _emit("emit_arithmetic", "fadd"), lambda y, a, b, da, db: da + db),
    "sub": Primitive(
        np.subtract, _emit("emit_arithmetic", "fsub"), lambda y, a, b, da, db: da - db
    ),
    "mul": Primitive(
        np.multiply, _emit("emit_arithmetic", "fmul"), lambda y, a, b, da, db: da * b + a * db
    ),
    "div": Primitive(
        np.divide, _emit("emit_arithmetic", "fdiv"), lambda y, a, b, da, db: (da - y * db) * (1 / b)
    ),
    "neg": Primitive(np.negative, _emit("emit_arithmetic", "fneg"), lambda y, a, da: -da),
    "abs": Primitive(
        np.abs, _emit("emit_intrinsic", "fabs"), lambda y, a, da: (a < 0).select(-da, da)
    ),
    "max": Primitive(
        np.maximum, _emit("emit_extremum", ">"), lambda y, a, b, da, db: (b < a).select(da, db)
    ),
    "min": Primitive(
        np.minimum, _emit("emit_extremum", "<"), lambda y, a, b, da, db: (a < b).select(da, db)
    ),
    "exp": Primitive(np.exp, _emit("emit_exp"), lambda y, a, da: y * da),
    # For arguments of at most 0. It omits the overflow test, and clamps a negligible result.
    "exp_nonpositive": Primitive(np.exp, _emit("emit_exp_nonpositive"), lambda y, a, da: y * da),
    "log": Primitive(np.log, _emit("emit_log"), lambda y, a, da: da * (1 / a)),
    "log1p": Primitive(np.log1p, _emit("emit_log1p"), lambda y, a, da: da * (1 / (1 + a))),
    # A zero tangent at an argument of 0 must not give 0 * infinity.
    "sqrt": Primitive(
        np.sqrt,
        _emit("emit_intrinsic", "sqrt"),
        lambda y, a, da: (da == 0).select(0, da * (0.5 / y)),
    ),
    "where": Primitive(
        np.where,
        _emit("emit_instruction", "select"),
        lambda y, condition, a, b, _, da, db: condition.select(da, db),
    ),
    "lt": Primitive(np.less, _emit("emit_comparison", "<")),
    "le": Primitive(np.less_equal, _emit("emit_comparison", "<=")),
    "eq": Primitive(np.equal, _emit("emit_comparison", "==")),
    "and": Primitive(np.logical_and, _emit("emit_instruction", "and_")),
    "or": Primitive(np.logical_or, _emit("emit_instruction", "or_")),
    "not": Primitive(np.logical_not, _emit("emit_instruction", "not_")),
}
