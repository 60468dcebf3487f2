"""Explicit SIMD arithmetic in Numba, on 8 or 16 participants at once.

The auto-vectoriser needs long loops, and would leave a typical study to scalar code. In compiled
code, `as_vectors(array)` is a view whose items are vectors along the last axis. They support +, -,
* and /, and scalar operands are broadcast.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

from trialwise.compiler.jit import get_host_cpu
from trialwise.core.arrays import Floats

WIDTH = get_host_cpu().lane_count
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_INSTRUCTIONS = {
    "fadd": (operator.add, operator.iadd),
    "fsub": (operator.sub, operator.isub),
    "fmul": (operator.mul, operator.imul),
    "fdiv": (operator.truediv, operator.itruediv),
}


def aligned_zeros(*shape: int) -> Floats:
    """Zeros aligned to a cache line, since loads that span two lines are slow."""
    size = int(np.prod(shape))
    buffer = np.zeros(size + 8)
    offset = -buffer.ctypes.data % 64 // 8
    return buffer[offset : offset + size].reshape(shape)


class _SimdVector(types.Type):  # type: ignore[misc]
    def can_convert_from(self, _: Any, other: Any) -> Any:
        return types.Conversion.safe if isinstance(other, types.Float | types.Integer) else None


_SIMD_VECTOR = _SimdVector("simd_vector")
register_model(_SimdVector)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _VECTOR)
)


@lower_cast(types.Number, _SimdVector)  # type: ignore[untyped-decorator]
def _broadcast(context: Any, builder: Any, numba_type: Any, _: Any, number: Any) -> Any:
    index = ir.IntType(32)
    value = context.cast(builder, number, numba_type, types.float64)
    inserted = builder.insert_element(_VECTOR(ir.Undefined), value, index(0))
    return builder.shuffle_vector(inserted, inserted, ir.VectorType(index, WIDTH)(None))


def _create_arithmetic_typer(_context: Any) -> Any:
    return lambda left, right: (
        _SIMD_VECTOR(_SIMD_VECTOR, _SIMD_VECTOR) if _SIMD_VECTOR in (left, right) else None
    )


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(_create_arithmetic_typer)
    lower_builtin(function, _SimdVector, _SimdVector)(
        lambda context, builder, signature, pair: getattr(builder, instruction)(*pair)
    )


for _instruction, _functions in _INSTRUCTIONS.items():
    for _function in _functions:
        _define_operator(_function, _instruction)


@intrinsic  # type: ignore[untyped-decorator]
def as_vectors(_: Any, array: Any) -> Any:
    """The array must be contiguous, and its last axis a multiple of `WIDTH`."""
    view = types.Array(_SIMD_VECTOR, array.ndim, "C", aligned=False)

    def emit_view(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        source = context.make_array(array)(context, builder, arguments[0])
        *shape, lanes = cgutils.unpack_tuple(builder, source.shape)
        *strides, _ = cgutils.unpack_tuple(builder, source.strides)
        shape.append(builder.udiv(lanes, lanes.type(WIDTH)))
        data, size = builder.bitcast(source.data, _VECTOR.as_pointer()), lanes.type(8 * WIDTH)
        result = context.make_array(view)(context, builder)
        context.populate_array(
            result, data=data, shape=shape, strides=[*strides, size], itemsize=size, meminfo=None
        )
        return result._getvalue()

    return (view(array), emit_view) if array.layout == "C" else None


@intrinsic  # type: ignore[untyped-decorator]
def vector_sqrt(_: Any, vector: Any) -> Any:
    def emit_sqrt(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        signature = ir.FunctionType(_VECTOR, [_VECTOR])
        name = f"llvm.sqrt.v{WIDTH}f64"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, signature, name), arguments
        )

    return _SIMD_VECTOR(_SIMD_VECTOR), emit_sqrt


@intrinsic  # type: ignore[untyped-decorator]
def reduce_sum(_: Any, vector: Any) -> Any:
    def emit_sum(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        values = [builder.extract_element(arguments[0], ir.IntType(32)(k)) for k in range(WIDTH)]
        while len(values) > 1:
            half = len(values) // 2
            values = list(map(builder.fadd, values[:half], values[half:], strict=True))
        return values[0]

    return types.float64(_SIMD_VECTOR), emit_sum
