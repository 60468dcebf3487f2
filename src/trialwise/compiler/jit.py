"""JIT-compiles programs for the host CPU, and caches the object code on disk."""

import ctypes
import hashlib
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from trialwise.compiler.codegen import build_module
from trialwise.compiler.instructions import Precision
from trialwise.compiler.program import Program
from trialwise.storage.access import write_atomically
from trialwise.storage.cache import get_cache_directory
from trialwise.storage.listing import find_paths

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5, ctypes.c_int64)
_DIGEST_BYTES = 32
_loaded: dict[str, Any] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class TargetCpu:
    triple: str
    name: str
    features: str

    @property
    def lane_count(self) -> int:
        return 16 if "+avx512f" in self.features else 8

    def create_target_machine(self) -> Any:
        target = llvm.Target.from_triple(self.triple)
        # The JIT's loader has no global offset table (GOT) on x86. Numba uses the same model.
        relocation = "static" if target.name.startswith("x86") else "default"
        return target.create_target_machine(self.name, self.features, 3, relocation, jit=True)


@cache
def get_host_cpu() -> TargetCpu:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ""
    with suppress(RuntimeError):  # unavailable on some systems; the CPU name then implies them
        features = llvm.get_host_cpu_features().flatten()
    return TargetCpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@cache
def compute_cache_namespace(package: Path, cpu: TargetCpu, versions: str) -> str:
    """A cache directory name that hashes the source of `package`, `cpu` and `versions`."""
    digest = hashlib.sha256(f"{cpu} {versions}".encode())
    for source in sorted(find_paths(package, "*.py")):
        digest.update(source.read_bytes())
    return f"{package.name}-{digest.hexdigest()[:20]}"


def compile_object(program: Program, precision: Precision, cpu: TargetCpu) -> bytes:
    machine = cpu.create_target_machine()
    module = llvm.parse_assembly(str(build_module(program, precision, cpu.lane_count)))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def load_kernel(program: Program, precision: Precision) -> Any:
    """The program as a C function, compiled only on a miss in the memory and disk caches."""
    namespace = compute_cache_namespace(Path(__file__).parent, get_host_cpu(), llvmlite.__version__)
    name = hashlib.sha256(f"{precision.dtype} {program.serialize()}".encode()).hexdigest()[:32]
    path = get_cache_directory() / namespace / f"{name}.kernel"
    with _lock:
        if str(path) not in _loaded:
            code = _read_cached_object(path)
            if code is None:
                code = compile_object(program, precision, get_host_cpu())
                with suppress(OSError):  # without a cache, the next run only has to compile again
                    write_atomically(path, hashlib.sha256(code).digest() + code)
            _loaded[str(path)] = _link_object(code)
        return _loaded[str(path)]


def _read_cached_object(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _link_object(code: bytes) -> Any:
    """On Windows, large stack frames call `__chkstk`, which LLVM resolves in this process."""
    engine = llvm.create_mcjit_compiler(
        llvm.parse_assembly(""), get_host_cpu().create_target_machine()
    )
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    function: Any = _SIGNATURE(engine.get_function_address("kernel"))
    function.engine = engine  # it owns the code's memory
    return function
