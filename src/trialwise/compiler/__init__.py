"""Compiles an expression graph, and its derivatives, to a SIMD loop over trials.

`graph` of `primitives` -> `likelihood` with `autodiff` -> `program` -> `codegen` -> LLVM -> `jit`
"""
