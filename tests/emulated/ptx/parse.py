"""The text of a module with one kernel, as its name, parameters, labels and instructions."""

import os
import re
from typing import NamedTuple


class Instruction(NamedTuple):
    """`@!%p1 ld.global.b32 %r1, [%rd2]` has the guard "!%p1" and the modifiers (global, b32)."""

    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[str]
    source_line: str  # of the Triton function, as in "kernel.py:60"

    @property
    def type(self):
        return self.modifiers[-1]


class Kernel(NamedTuple):
    name: str
    parameter_bytes: list[int]
    body: list[Instruction | str]  # a string is a label


_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\).*?\{(.*?)\$L__func_end", re.DOTALL)
_STATEMENT = re.compile(
    r"""\.loc\s+(?P<file>\d+)\s+(?P<line>\d+)[^\n]*
      | \.[^;]*;
      | (?P<label>[$\w]+):(?!:)
      | (?:@(?P<guard>\S+)\s+)? (?P<opcode>[a-z][\w.:]*) (?P<operands>[^;]*);""",
    re.VERBOSE,
)
_FAILED_ASSERTION = re.compile(r"\{[^{}]*call\.uni\s+__assertfail[^{}]*\}")
_OPERAND = re.compile(r"\s*(\{[^}]*\}|[^,]+)")


def parse(ptx):
    ptx = _FAILED_ASSERTION.sub("trap;", re.sub(r"//.*", "", ptx))
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx))
    name, parameters, text = _ENTRY.search(ptx).groups()
    body, source_line = [], "?"
    for found in _STATEMENT.finditer(text):
        if found["file"]:
            source_line = f"{os.path.basename(files[found['file']])}:{found['line']}"
        elif found["label"]:
            body.append(found["label"])
        elif found["opcode"]:
            opcode, *modifiers = found["opcode"].split(".")
            operands = [operand.strip() for operand in _OPERAND.findall(found["operands"])]
            body.append(Instruction(found["guard"], opcode, modifiers, operands, source_line))
    bits = re.findall(r"\.param \.[a-z](\d+)", parameters)
    return Kernel(name, [int(count) // 8 for count in bits], body)
