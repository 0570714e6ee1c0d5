"""From LLVM's text to machine code in this process."""

from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from ..forks import UNFORKED

_IS_LLVM_15 = llvm.llvm_version_info[0] == 15  # In llvmlite 0.44, which Numba 0.61 requires.


class Processor(NamedTuple):
    """What code is generated for."""

    triple: str
    name: str
    features: str  # Such as "+avx2,-avx512f".

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        features = self.features + ","
        return 64 if "+avx512f," in features else 32 if "+avx," in features else 16

    @property
    def registers(self) -> int:
        """How many vector registers it has."""
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32


@cache
def this_processor() -> Processor:
    llvm.check_jit_execution()  # An OSError where a security policy forbids new code.
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ""
    with suppress(RuntimeError):  # LLVM cannot list them on every system. The name implies them.
        features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@cache
def _machine(processor: Processor) -> Any:
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, opt=2, jit=True)


@cache
def _context() -> Any:
    """Our own, since LLVM 15 has opaque pointers only on request, and Numba's must stay typed."""
    if _IS_LLVM_15:
        return llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True))
    return llvm.get_global_context()


def parse(text: str, processor: Processor) -> tuple[Any, Any]:
    """The checked module with its variables in registers, and the machine that compiles it."""
    machine, module = _machine(processor), llvm.parse_assembly(text, _context())
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    module.verify()
    # The code is written as it should run, so LLVM's slow optimisation passes are left out.
    if _IS_LLVM_15:
        passes, builders = llvm.create_module_pass_manager(), []
    else:
        passes = llvm.create_new_module_pass_manager()
        builders = [llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())]
    passes.add_sroa_pass()
    passes.run(module, *builders)
    return module, machine


class Compiled(NamedTuple):
    address: int
    owner: object  # The code lives as long as this does.


@lru_cache(maxsize=256)
def compiled(text: str, processor: Processor) -> Compiled:
    """The function `nn_xp` of this text. Equal text is equal code, so the cache is never stale."""
    with UNFORKED:
        module, machine = parse(text, processor)
        # A loader owns its machine. One that has compiled nothing takes far less memory.
        loader = llvm.create_mcjit_compiler(
            llvm.parse_assembly("", _context()), _machine.__wrapped__(processor)
        )
        loader.add_object_file(llvm.ObjectFileRef.from_data(machine.emit_object(module)))
        loader.finalize_object()
        address = loader.get_function_address("nn_xp")
        module.close()
    assert address, "the compiled function was not found"
    return Compiled(address, loader)
