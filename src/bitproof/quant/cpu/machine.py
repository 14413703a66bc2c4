"""Compiles LLVM's IR to machine code for this CPU.

The processes of a suite need the same kernels. The suite names a private folder in
BITPROOF_KERNELS, and the first process to compile a kernel saves it there for the others. The
folder must not outlive the run, since nothing tells one version of a kernel from the next.
"""

import hashlib
import os
import pickle
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from filelock import FileLock

_ENGINES: list[Any] = []  # each owns the code of one kernel


def load(variant: object, trace: Callable[[], str], cpu: str, features: str) -> int:
    """The address of the function `entry`, in the IR that `trace` gives.

    Tracing takes longer than compiling, so a saved kernel is found by `variant`, and not by its IR.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()

    def build() -> bytes:
        return _compile(trace(), cpu, features)

    folder = os.environ.get("BITPROOF_KERNELS")
    name = hashlib.sha256(pickle.dumps((variant, cpu, features)))
    code = _once(Path(folder, name.hexdigest()), build) if folder else build()
    empty = llvm.parse_assembly("", llvm.create_context())
    engine = llvm.create_mcjit_compiler(empty, _machine(cpu, features))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _ENGINES.append(engine)
    return engine.get_function_address("entry")


def _machine(cpu: str, features: str) -> Any:
    return llvm.Target.from_default_triple().create_target_machine(cpu, features, jit=True)


@cache
def _compile(source: str, cpu: str, features: str) -> bytes:
    machine = _machine(cpu, features)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


def _once(file: Path, build: Callable[[], bytes]) -> bytes:
    """Read the file, building it first if no other process has.

    The file appears whole or not at all. If the folder is full or gone, the build is not shared.
    """
    draft = file.with_suffix(".draft")
    try:
        with FileLock(file.with_suffix(".lock"), poll_interval=0.005):
            if not file.exists():
                draft.write_bytes(build())
                draft.rename(file)
        return file.read_bytes()
    except OSError:
        return build()
