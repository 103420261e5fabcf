"""From LLVM's assembly language to a function that Python calls. This is the only file that imports llvmlite."""

import ctypes
import functools
import re
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from minigrad.arrays import Function
from minigrad.errors import ignoring_errors

# The oldest and the newest llvmlite that kernels are tested with. pyproject.toml has the same range.
OLDEST, NEWEST = (0, 45), (0, 50)
if not OLDEST <= tuple(map(int, re.findall(r"\d+", llvmlite.__version__)[:2])) <= NEWEST:
    raise ImportError(
        f"Kernels need llvmlite {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, "
        f"""but this is {llvmlite.__version__}. Install the 'fast' extra, or leave out backend="llvm" to use NumPy."""
    )

# NumPy's C interface promises that an array's address comes straight after the header that every object has.
_ADDRESS_FIELD = object.__basicsize__
_METH_FASTCALL = 0x80
_NAME = ctypes.create_string_buffer(b"kernel")
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_UFUNC_LAYOUT = b"numpy_1.24_ufunc_call_info"  # NumPy changes this name whenever it changes the layout.

_PYTHON = {
    "PyObject_CallNoArgs": "ptr @{}(ptr)",
    "Py_DecRef": "void @{}(ptr)",
    "PyFloat_AsDouble": "double @{}(ptr)",
    "PyLong_AsLongLong": "i64 @{}(ptr)",
    "PyBool_FromLong": "ptr @{}(i64)",
    "PyErr_Occurred": "ptr @{}()",
    "PyErr_CheckSignals": "i32 @{}()",
    "PyEval_SaveThread": "ptr @{}()",
    "PyEval_RestoreThread": "void @{}(ptr)",
}

# A long loop calls this now and then. It gives other threads a turn, and returns false after Ctrl-C.
CHECK_SIGNALS = """define internal i1 @check_signals() noinline nounwind cold {
%thread = call ptr @PyEval_SaveThread()
call void @PyEval_RestoreThread(ptr %thread)
%status = call i32 @PyErr_CheckSignals()
%fine = icmp eq i32 %status, 0
ret i1 %fine
}"""

# How a loop has Python make a call that kernels cannot. It returns false if that raised an error.
CALL_BACK = """define internal i1 @call_back(ptr %function) noinline nounwind {
%result = call ptr @PyObject_CallNoArgs(ptr %function)
call void @Py_DecRef(ptr %result)
%fine = icmp ne ptr %result, null
ret i1 %fine
}"""

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
for _name in _PYTHON:
    llvm.add_symbol(_name, ctypes.cast(getattr(ctypes.pythonapi, _name), ctypes.c_void_p).value)


class Cpu(NamedTuple):
    name: str
    features: str

    @property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16

    def target_machine(self) -> Any:
        return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(*self, opt=1, jit=True)


CPU = Cpu(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def kernel(definitions: Sequence[str], kinds: Sequence[type]) -> Function:
    """A built-in function that runs `@run` on a table of its arguments' addresses, and returns what that does.

    `kinds` has np.ndarray, float, int, bool or object for each argument. Nothing checks them: the caller must.
    """
    declarations = [f"declare {signature.format(name)}" for name, signature in _PYTHON.items()]
    likely = '!0 = !{!"branch_weights", i32 1000, i32 1}'
    code = _machine_code("\n".join([*declarations, *definitions, _entry_point(kinds), likely]), CPU)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), CPU.target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    method = struct.pack("PPiP", ctypes.addressof(_NAME), engine.get_function_address("kernel"), _METH_FASTCALL, 0)
    # The function holds the only reference to the engine, so its code is freed along with it.
    return _new_builtin(method, (engine, method), None)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=32)
def _machine_code(source: str, cpu: Cpu) -> bytes:
    """The latest few are kept as plain bytes, as a search over settings builds the same kernel again and again."""
    target = cpu.target_machine()
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        # The source is in vectors already. All that it needs is to have its local memory moved into registers.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
        module.verify()  # On faulty code, this raises where the next line would end the process.
        return target.emit_object(module)  # type: ignore[no-any-return]


class UfuncLoop(NamedTuple):
    addresses: tuple[int, ...]  # Of the function, and of the context and the data that it is to be given.
    dtype: np.dtype[Any]  # Of its result.
    owner: object  # They stay valid for as long as this exists.


def ufunc_loop(ufunc: Any, dtype: np.dtype[Any]) -> UfuncLoop | None:
    """The machine code that NumPy or SciPy itself runs for a ufunc. None if NumPy no longer gives it out this way."""
    with ignoring_errors():
        dtypes, capsule = ufunc._resolve_dtypes_and_context((dtype,) * ufunc.nin + (None,))
        ufunc._get_strided_loop(capsule)
        fields = (ctypes.c_size_t * 3).from_address(_capsule_pointer(capsule, _UFUNC_LAYOUT))
        return UfuncLoop(tuple(fields), dtypes[-1], capsule) if set(dtypes[:-1]) == {dtype} else None
    return None


def _entry_point(kinds: Sequence[type]) -> str:
    lines = [f"%table = alloca [{len(kinds)} x ptr]"]
    for i, kind in enumerate(kinds):
        lines += [f"%in{i} = getelementptr ptr, ptr %arguments, i64 {i}", f"%object{i} = load ptr, ptr %in{i}"]
        if kind is object:
            lines += [f"%address{i} = getelementptr i8, ptr %object{i}, i64 0"]
        elif kind is np.ndarray:
            lines += [f"%field{i} = getelementptr i8, ptr %object{i}, i64 {_ADDRESS_FIELD}"]
            lines += [f"%address{i} = load ptr, ptr %field{i}"]
        else:
            number, read = ("double", "PyFloat_AsDouble") if kind is float else ("i64", "PyLong_AsLongLong")
            lines += [f"%address{i} = alloca {number}", f"%number{i} = call {number} @{read}(ptr %object{i})"]
            lines += [f"store {number} %number{i}, ptr %address{i}"]
        lines += [f"%out{i} = getelementptr ptr, ptr %table, i64 {i}", f"store ptr %address{i}, ptr %out{i}"]
    return "\n".join(["define ptr @kernel(ptr %self, ptr %arguments, i64 %count) nounwind {", *lines, _RUN_AND_RETURN])


# Python has an exception waiting if an integer was too large, or after Ctrl-C. Returning null raises it.
_RUN_AND_RETURN = """%passed = call i1 @run(ptr %table)
%exception = call ptr @PyErr_Occurred()
%is_fine = icmp eq ptr %exception, null
br i1 %is_fine, label %fine, label %raise
fine:
%number = zext i1 %passed to i64
%result = call ptr @PyBool_FromLong(i64 %number)
ret ptr %result
raise:
ret ptr null
}"""


def check_assumptions() -> None:
    """Raise ImportError unless this Python, NumPy and machine are as kernels take them to be."""
    array = np.zeros(1)
    if ctypes.c_void_p.from_address(id(array) + _ADDRESS_FIELD).value != array.ctypes.data:
        raise ImportError("Kernels cannot find an array's memory in this build of Python and NumPy.")
    alone, _view = sys.getrefcount(array), array[:]
    if sys.getrefcount(array) <= alone:
        raise ImportError("Kernels reuse an array that nothing refers to, and this Python does not tell when that is.")
    try:
        llvm.check_jit_execution()  # Where the system forbids running new code, trying it would end the process.
        has_run = kernel([_COPY_A_NUMBER], [np.ndarray, float])(array, 2.5)
    except Exception as error:
        raise ImportError(f"llvmlite cannot build or load machine code here: {error}") from error
    if not has_run or array[0] != 2.5:
        raise ImportError("Machine code gives wrong results here.")


_COPY_A_NUMBER = """define internal i1 @run(ptr %table) {
%target = load ptr, ptr %table
%second = getelementptr ptr, ptr %table, i64 1
%source = load ptr, ptr %second
%number = load double, ptr %source
store double %number, ptr %target
ret i1 true
}"""

check_assumptions()
