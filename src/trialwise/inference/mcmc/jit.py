"""Compiles the sampler once for all models, and caches it on disk.

Numba has no public API to set LLVM function attributes, disable reference counting, or choose a
function's cache, so this module uses its internals. pyproject.toml bounds its version.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering

from trialwise.compiler.jit import compute_cache_namespace, get_host_cpu
from trialwise.storage.cache import get_cache_directory


class _OptimizeSizeLower(Lower):  # type: ignore[misc]
    """The loops are too short to gain from unrolling, which also doubles the compile time."""

    def pre_lower(self) -> None:
        super().pre_lower()
        self.function.attributes.add("optsize")


@register_pass(mutates_CFG=True, analysis_only=False)
class _OptimizeSizeLowering(NativeLowering):  # type: ignore[misc]
    _name, lowering_class = "trialwise_lowering", _OptimizeSizeLower


class _Compiler(CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            (_OptimizeSizeLowering if p is NativeLowering else p, x) for p, x in pipeline.passes
        ]
        pipeline.finalize()
        return [pipeline]


# No fastmath: fresh and cached code would round differently, and give a seed different draws.
_OPTIONS = {"error_model": "numpy", "pipeline_class": _Compiler}
# Inner functions allocate nothing, so they need no reference counting.
_INNER = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}


class _FaultTolerantCache(FunctionCache):  # type: ignore[misc]
    """A damaged file or a full disk costs a compilation, not the fit."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):
            super().save_overload(*arguments)


def jit_inline[Function: Callable[..., object]](function: Function) -> Function:
    """For the inner functions: inlined, since a call would copy every field of their tuples."""
    return cast(Function, numba.njit(forceinline=True, **_INNER)(function))


def jit_entry_point[Function: Callable[..., object]](function: Function) -> Function:
    """For the function that Python calls. Its cached code includes all that it calls."""
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    # Numba alone would watch only this function's file, and would write beside the source.
    directory = get_cache_directory() / compute_cache_namespace(
        Path(__file__).parent, get_host_cpu(), numba.__version__
    )
    previous_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(directory)
    with suppress(RuntimeError):  # no cache directory is writable
        dispatcher._cache = _FaultTolerantCache(function)
    numba.config.CACHE_DIR = previous_directory
    return cast(Function, dispatcher)
