"""Code generation: lowers a program's loop nest to a function in LLVM IR.

    kernel(parameters, output, trials, starts, spans, block_count)

parameters      float64 [parameter, lane]
output          float64 [sum, lane], or [trial in the order run, row, lane in block]
trials          [trial, column, lane in block], in the kernel's precision
starts          int64: each sequence's first trial, then the end
spans           int64 [block, 2]: its first sequence, and the one after its last. A block of
                participants can be listed several times, to run it with other parameters.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from trialwise.compiler.instructions import InstructionEmitter, Precision
from trialwise.compiler.program import Program

_INDEX = ir.IntType(64)
# Strip mining: partial sums are flushed to float64 after each strip, to bound rounding error.
_MAX_STRIP_LENGTH = 48


def build_module(program: Program, precision: Precision, lane_count: int) -> Any:
    module = ir.Module()
    pointers = [ir.DoubleType(), ir.DoubleType(), precision.scalar, _INDEX, _INDEX]
    signature = ir.FunctionType(ir.VoidType(), [*(t.as_pointer() for t in pointers), _INDEX])
    function = ir.Function(module, signature, "kernel")
    function.attributes.add("nounwind")
    function.attributes.alignstack = 64  # or spilled vectors may straddle cache lines
    builder = ir.IRBuilder(function.append_basic_block())
    _LoopEmitter(
        program, InstructionEmitter(builder, precision, lane_count), function.args
    ).emit_block_loop()
    builder.ret_void()
    return module


class _LoopEmitter:
    def __init__(
        self, program: Program, emitter: InstructionEmitter, arguments: tuple[Any, ...]
    ) -> None:
        self.program, self.emitter, self.builder = program, emitter, emitter.builder
        self.parameters, self.output, self.trials, self.starts, self.spans, self.block_count = (
            arguments
        )
        self.doubles = ir.VectorType(ir.DoubleType(), emitter.lane_count)
        allocate = self.builder.alloca
        self.state = [allocate(emitter.floats) for _ in program.loop_state]
        self.partial_sums = [allocate(emitter.floats) for _ in program.sums]
        self.sums = [allocate(self.doubles) for _ in program.sums]
        self.product = allocate(emitter.floats)
        self.trial_counter = allocate(_INDEX)
        self.builder.store(_INDEX(0), self.trial_counter)

    def emit_block_loop(self) -> None:
        builder, program = self.builder, self.program
        with self.emit_counted_loop(_INDEX(0), self.block_count) as block:
            value_map = {}
            for k, parameter in enumerate(program.parameters):
                value = builder.load(
                    self.emit_element_pointer(self.parameters, _INDEX(k), self.block_count, block),
                    align=8,
                )
                value_map[parameter] = builder.fptrunc(value, self.emitter.floats)
            for total in self.sums:
                builder.store(self.doubles(None), total)
            with self.emit_counted_loop(
                *self.load_bounds(self.spans, builder.add(block, block))
            ) as sequence:
                self.emit_sequence(sequence, value_map)
            for k, total in enumerate(self.sums):
                address = self.emit_element_pointer(self.output, _INDEX(k), self.block_count, block)
                builder.store(builder.load(total), address, align=8)

    def emit_sequence(self, sequence: Any, value_map: dict[Any, Any]) -> None:
        builder, emitter, program = self.builder, self.emitter, self.program
        begin, end = self.load_bounds(self.starts, sequence)
        initial_values = emitter.lower_expressions(
            [start for start, _ in program.loop_state.values()],
            value_map | self.load_columns(begin),
        )
        for value, variable in zip(initial_values, self.state, strict=True):
            builder.store(value, variable)
        # One log per strip, which is short enough that the product cannot overflow.
        strip_length = min(_MAX_STRIP_LENGTH, int(120 / math.log2(max(2, program.divisor_bound))))
        with self.emit_counted_loop(begin, end, strip_length) as strip_begin:
            builder.store(emitter.splat_float(1), self.product)
            for partial in self.partial_sums:
                builder.store(emitter.splat_float(0), partial)
            strip_end = builder.add(strip_begin, _INDEX(strip_length))
            strip_end = builder.select(builder.icmp_signed("<", strip_end, end), strip_end, end)
            with self.emit_counted_loop(strip_begin, strip_end) as trial:
                self.emit_trial(trial, dict(value_map))
            for k, (partial, total) in enumerate(zip(self.partial_sums, self.sums, strict=True)):
                value = builder.load(partial)
                if k == 0:
                    value = emitter.emit_primitive(
                        "sub", value, emitter.emit_log(builder.load(self.product))
                    )
                widened = builder.fpext(value, self.doubles)
                builder.store(builder.fadd(builder.load(total), widened), total)

    def emit_trial(self, trial: Any, value_map: dict[Any, Any]) -> None:
        builder, emitter, program = self.builder, self.emitter, self.program
        value_map |= self.load_columns(trial)
        value_map.update(zip(program.loop_state, map(builder.load, self.state), strict=True))
        output_row = builder.load(self.trial_counter)
        builder.store(builder.add(output_row, _INDEX(1)), self.trial_counter)
        for k, value in enumerate(emitter.lower_expressions(program.trial_outputs, value_map)):
            address = self.emit_element_pointer(
                self.output, output_row, _INDEX(len(program.trial_outputs)), _INDEX(k)
            )
            builder.store(builder.fpext(value, self.doubles), address, align=8)
        # Instruction scheduling: the high-latency divisor first, and the dependent sums last.
        (divisor,) = emitter.lower_expressions([program.divisor], value_map)
        next_values = emitter.lower_expressions(
            [updated for _, updated in program.loop_state.values()], value_map
        )
        terms = emitter.lower_expressions(program.sums, value_map)
        builder.store(
            emitter.emit_primitive("mul", builder.load(self.product), divisor), self.product
        )
        for term, variable in zip(terms, self.partial_sums, strict=True):
            builder.store(emitter.emit_primitive("add", builder.load(variable), term), variable)
        for value, variable in zip(next_values, self.state, strict=True):
            builder.store(value, variable)

    def load_columns(self, trial: Any) -> dict[Any, Any]:
        column_count = _INDEX(len(self.program.inputs))
        return {
            column: self.builder.load(
                self.emit_element_pointer(self.trials, trial, column_count, _INDEX(k)), align=4
            )
            for k, column in enumerate(self.program.inputs)
        }

    def emit_element_pointer(self, array: Any, row: Any, row_length: Any, column: Any) -> Any:
        """The `getelementptr` (GEP) of one vector in a two-dimensional array of vectors."""
        builder = self.builder
        vectors = ir.VectorType(array.type.pointee, self.emitter.lane_count).as_pointer()
        offset = builder.add(builder.mul(row, row_length), column)
        return builder.gep(builder.bitcast(array, vectors), [offset])

    def load_bounds(self, offsets: Any, index: Any) -> tuple[Any, Any]:
        builder = self.builder
        next_index = builder.add(index, _INDEX(1))
        return builder.load(builder.gep(offsets, [index])), builder.load(
            builder.gep(offsets, [next_index])
        )

    @contextmanager
    def emit_counted_loop(self, begin: Any, end: Any, step: int = 1) -> Iterator[Any]:
        builder, preheader = self.builder, self.builder.block
        header, body, exit_block = (builder.append_basic_block() for _ in range(3))
        builder.branch(header)
        builder.position_at_end(header)
        index = builder.phi(_INDEX)
        index.add_incoming(begin, preheader)
        builder.cbranch(builder.icmp_signed("<", index, end), body, exit_block)
        builder.position_at_end(body)
        yield index
        index.add_incoming(builder.add(index, _INDEX(step)), builder.block)
        builder.branch(header)
        builder.position_at_end(exit_block)
