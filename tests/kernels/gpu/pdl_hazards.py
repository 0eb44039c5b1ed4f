"""Lists what a compiled kernel can do before it waits for the previous kernel (sm_90)."""

import re

WAIT = "ACQBULK"  # griddepcontrol.wait
ORDERED_OPCODES = {
    "LD",
    "LDG",
    "LDGSTS",
    "UTMALDG",
    "ST",
    "STG",
    "UTMASTG",
    "ATOM",
    "ATOMG",
    "RED",
    "REDG",
    "EXIT",
}


def find_opcodes_before_wait(instructions, labels):
    """The global memory accesses and exits on any path from the entry to the wait."""
    opcodes, visited, stack = set(), set(), [0]
    while stack:
        index = stack.pop()
        while index < len(instructions) and index not in visited:
            visited.add(index)
            _, predicate, opcode, operands = instructions[index]
            opcode = opcode.split(".")[0]
            opcodes.add(opcode)
            if opcode == "BRA":
                stack.append(labels[re.search(r"\.L_x_\d+", operands[-1])[0]])
            if not predicate and (opcode in (WAIT, "EXIT") or (opcode == "BRA" and len(operands) == 1)):
                break
            index += 1
    return sorted(opcodes & ORDERED_OPCODES)
