"""The processor, and the compilation of a kernel's text for it. All use of llvmlite is here."""

import ctypes
import functools
import importlib
import platform
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from leafwise.programs._roles import Unsupported

MAX_KERNELS = 128
"""How many kernels are kept for reuse. A fit needs a handful, and each holds about a megabyte."""

OLDEST_LLVM = 20
"""That of the oldest llvmlite that leafwise allows."""


class FlushMode(NamedTuple):
    """Instructions that make subnormals count as zero, as in XLA, and that undo it."""

    enter: str
    leave: str
    declarations: str


_X86 = FlushMode(  # FTZ and DAZ are bits 15 and 6 of MXCSR.
    """%saved = alloca i32
%changed = alloca i32
call void @llvm.x86.sse.stmxcsr(ptr %saved)
%mode = load i32, ptr %saved
%flushing = or i32 %mode, u0x8040
store i32 %flushing, ptr %changed
call void @llvm.x86.sse.ldmxcsr(ptr %changed)""",
    "call void @llvm.x86.sse.ldmxcsr(ptr %saved)",
    "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)",
)
_ARM = FlushMode(  # FZ is bit 24 of FPCR.
    """%mode = call i64 @llvm.aarch64.get.fpcr()
%flushing = or i64 %mode, u0x1000000
call void @llvm.aarch64.set.fpcr(i64 %flushing)""",
    "call void @llvm.aarch64.set.fpcr(i64 %mode)",
    "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)",
)
_FLUSH_MODES = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}

_NARROWER = {
    "x86-64": {"sse2"},
    "x86-64-v2": {"sse4.2", "popcnt"},
    "sandybridge": {"avx"},
    "x86-64-v3": {"avx", "avx2", "fma", "bmi2"},
    "haswell": {"avx", "avx2", "fma", "bmi2"},
}
"""Processors that can be asked for by name, and what this one needs to run their code."""


class Processor(NamedTuple):
    """What code is made for. Its vectors hold `width` numbers of 64 bits."""

    name: str
    features: str
    width: int
    flush: FlushMode


class Kernel(NamedTuple):
    """A compiled function, which is valid while its engine lives."""

    address: int
    engine: object


@functools.cache
def _llvm() -> ModuleType:
    advice = "(install it with: pip install 'leafwise[native]')"
    try:
        llvm = importlib.import_module("llvmlite.binding")
    except (ImportError, OSError) as error:
        raise Unsupported(f"llvmlite could not be imported {advice}") from error
    if llvm.llvm_version_info[0] < OLDEST_LLVM:
        raise Unsupported(f"a newer llvmlite is needed {advice}")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise Unsupported("this system does not let a process run code that it made") from error
    return llvm


@functools.cache
def find_processor(cpu: str | None) -> Processor:
    """This machine's processor, or a narrower one by its name in LLVM."""
    flush = _FLUSH_MODES.get(platform.machine().lower())
    if flush is None or ctypes.sizeof(ctypes.c_void_p) != ctypes.sizeof(ctypes.c_int64):
        raise Unsupported(f"native code is not generated for {platform.machine()} processors")
    llvm = _llvm()
    try:
        host = llvm.get_host_cpu_features()
    except RuntimeError as error:
        raise Unsupported("LLVM cannot tell what this processor supports") from error
    present = {feature for feature, has in host.items() if has}
    features = present if cpu is None else _NARROWER[cpu]
    if not features <= present:
        raise Unsupported(f"this processor cannot run code for {cpu}")
    width = 8 if "avx512f" in features else 4 if "avx" in features else 2
    if cpu is None:
        return Processor(llvm.get_host_cpu_name(), host.flatten(), width, flush)
    return Processor(cpu, "", width, flush)


@functools.cache
def object_layout() -> tuple[int, int]:
    """The offsets of the items in a tuple, and of the address of the data in a NumPy array.

    A kernel reads these far sooner than Python can. Both are fixed by the binary interfaces that
    C extensions are compiled against, and are confirmed here before any kernel relies on them.
    """
    items, data, probe = tuple.__basicsize__, object.__basicsize__, (np.empty(1),)
    read = ctypes.c_void_p.from_address
    if (
        platform.python_implementation() != "CPython"
        or read(id(probe) + items).value != id(probe[0])
        or read(id(probe[0]) + data).value != probe[0].ctypes.data
    ):
        raise Unsupported("this Python lays out its objects in an unknown way")
    return items, data


@functools.lru_cache(MAX_KERNELS)
def compile_kernel(text: str, libm: frozenset[str], processor: Processor) -> Kernel:
    """Machine code for the function `kernel` in this text.

    The text is already vectorised and free of repetition, so no optimiser runs before the code
    generator. llvmlite serialises its own calls.
    """
    llvm = _llvm()
    engine = llvm.create_mcjit_compiler(_module(text), _machine(processor, is_optimised=True))
    for name in libm:
        if not llvm.address_of_symbol(name):
            raise Unsupported(f"the function uses {name}, which was not found in C's library")
    engine.finalize_object()
    return Kernel(engine.get_function_address("kernel"), engine)


def object_code(text: str, processor: Processor, *, is_optimised: bool) -> bytes:
    """The same as bytes, which another process can load."""
    return bytes(_machine(processor, is_optimised=is_optimised).emit_object(_module(text)))


def load_object(code: bytes) -> Kernel:
    """The function `kernel` of some object code."""
    llvm, machine = _llvm(), _machine(find_processor(None), is_optimised=False)
    engine = llvm.create_mcjit_compiler(_module(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return Kernel(engine.get_function_address("kernel"), engine)


def llvm_version() -> tuple[int, ...]:
    """That of the code generator."""
    return tuple(_llvm().llvm_version_info)


def _module(text: str) -> Any:
    llvm = _llvm()
    module = llvm.parse_assembly(text, llvm.get_global_context())
    module.triple = llvm.get_process_triple()
    module.verify()
    return module


def _machine(processor: Processor, *, is_optimised: bool) -> Any:
    target = _llvm().Target.from_triple(_llvm().get_process_triple())
    level = int(is_optimised)
    return target.create_target_machine(processor.name, processor.features, opt=level, jit=True)
