"""PTX that Pallas has no operation for. The interpreter cannot run it."""

from pallas_kernels.common.compat import Value, ir, llvm, plgpu


def run(text: str, constraints: str = "", *operands: Value) -> None:
    """Inside `inline_mgpu`. The instructions are taken to write memory."""
    clobbers = ",".join(filter(None, [constraints, "~{memory}"]))
    llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, text, clobbers, has_side_effects=True)


def result_of(text: str, constraints: str, *operands: Value) -> Value:
    """The same for an instruction that gives an int32, and writes no memory."""
    kind = ir.IntegerType.get_signless(32)
    return llvm.inline_asm(kind, operands, text, constraints, has_side_effects=True)


def emit(text: str, interpret: bool) -> None:
    """From a kernel's own body."""
    if not interpret:
        plgpu.inline_mgpu()(lambda _: run(text))()
