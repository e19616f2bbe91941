"""Turns nvcc's PTX for our kernels into C++ that runs one thread, with every access checked.

python translate_ptx.py kernels.ptx > kernels.cpp

It knows integer instructions only, and no barriers or shared memory. Anything else is an error.
Every register is a uint64_t, and each instruction casts its operands to its own type.
"""

import re
import sys
from pathlib import Path

SPECIAL_REGISTERS = {
    "%ctaid.x": "thread.block_index",
    "%ntid.x": "thread.block_size",
    "%tid.x": "thread.thread_index",
}
OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "rem": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def cpp_type(ptx_type):
    if ptx_type == "pred":
        return "bool"
    kind, bits = re.fullmatch(r"([sub])(8|16|32|64)", ptx_type).groups()
    return f"int{bits}_t" if kind == "s" else f"uint{bits}_t"


def value(operand):
    if operand in SPECIAL_REGISTERS:
        return SPECIAL_REGISTERS[operand]
    return operand[1:] if operand.startswith("%") else f"{int(operand, 0) % 2**64}ULL"


def cast(ptx_type, operand):
    return f"{cpp_type(ptx_type)}({value(operand)})"


def translate_access(opcode, modifiers, operands):
    """A load or a store, of one register or of a vector such as {%r1, %r2}."""
    space, element = modifiers[0], cpp_type(modifiers[-1])
    registers, address = operands if opcode == "ld" else reversed(operands)
    registers = re.findall(r"[^{}, ]+", registers)
    base, _, offset = address.strip("[]").partition("+")
    if space == "param":
        start = f"parameters[{base.rpartition('_')[2]}].data() + {offset or 0}"
    else:
        assert space == "global", f"{space} memory is not simulated"
        size = f"{len(registers)} * sizeof({element})"
        start = f"checked_address({value(base)} + {offset or 0}, {size}, thread.device)"
    move = "{register} = at[{i}];" if opcode == "ld" else "at[{i}] = {register};"
    moves = (move.format(register=value(name), i=i) for i, name in enumerate(registers))
    return f"{{ auto* at = ({element}*)({start}); {' '.join(moves)} }}"


def translate_arithmetic(opcode, modifiers, sources):
    """The expression for an instruction's result."""
    ptx_type = modifiers[-1]
    if opcode == "selp":
        return f"{value(sources[2])} ? {cast(ptx_type, sources[0])} : {cast(ptx_type, sources[1])}"
    operands = [cast(ptx_type, source) for source in sources]
    match opcode, modifiers[:-1]:
        case ("mov", []) | ("cvta", ["to", "global"]):
            return operands[0]
        case "cvt", [target_type]:
            return f"{cpp_type(target_type)}({operands[0]})"
        case "setp", [comparison]:
            return f"{operands[0]} {COMPARISONS[comparison]} {operands[1]}"
        case "mul", ["wide"]:
            return f"{cpp_type(ptx_type[0] + '64')}({operands[0]}) * {operands[1]}"
        case _, [] | ["lo"] if opcode in OPERATORS:
            return f"{cpp_type(ptx_type)}({operands[0]} {OPERATORS[opcode]} {operands[1]})"
    sys.exit(f"{__file__} does not know {'.'.join([opcode, *modifiers])}: add it")


def translate_statement(statement):
    if statement.endswith(":"):
        return f"{statement.lstrip('$')};"
    if declared := re.fullmatch(r"\.reg \S+\s+%(\w+)<(\d+)>", statement):
        names = (f"{declared[1]}{number} = 0" for number in range(int(declared[2])))
        return f"[[maybe_unused]] uint64_t {', '.join(names)};"
    if guarded := re.fullmatch(r"@(!?)%(\w+)\s+(.*)", statement):
        return f"if ({guarded[1]}{guarded[2]}) {translate_statement(guarded[3])}"
    instruction, *operands = re.findall(r"\{.*?\}|[^,\s]+", statement)
    opcode, *modifiers = instruction.split(".")
    match opcode:
        case "ret":
            return "return;"
        case "trap":
            return 'throw Fault{"a trap"};'
        case "bra":
            return f"goto {operands[0].lstrip('$')};"
        case "ld" | "st":
            return translate_access(opcode, modifiers, operands)
    return f"{value(operands[0])} = {translate_arithmetic(opcode, modifiers, operands[1:])};"


def parameter_bytes(declaration):
    """Of `.param .u64 name`, or of a struct: `.param .align 8 .b8 name[48]`."""
    count = re.search(r"\[(\d+)\]", declaration)
    return int(re.search(r"\.[sub](\d+)", declaration)[1]) // 8 * (int(count[1]) if count else 1)


def translate(ptx):
    yield '#include "simulator.h"\nnamespace simulator {'
    table = []
    entries = re.findall(r"\.entry (\w+)\((.*?)\)\s*\{(.*?)\n\}", re.sub(r"//.*", "", ptx), re.S)
    for mangled_name, parameters, body in entries:
        # The rest of the name can differ from one compilation to the next.
        name = re.search(r"[a-z]+_kernelI[a-z]", mangled_name)[0]
        sizes = ", ".join(str(parameter_bytes(each)) for each in parameters.split(","))
        table.append(f'{{"{name}", {name}, {{{sizes}}}}}')
        yield f"static void {name}(const std::vector<std::string>& parameters, Thread thread) {{"
        for statement in re.findall(r"\$\w+:|[^;\s][^;]*", body):
            yield translate_statement(statement)
        yield "}"
    yield f"std::vector<Kernel> translated_kernels() {{ return {{{', '.join(table)}}}; }}\n}}"


if __name__ == "__main__":
    print("\n".join(translate(Path(sys.argv[1]).read_text())))
