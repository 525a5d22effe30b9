"""The C that one CUDA thread runs: its operands, and the points where it gives way to others."""

import re

RULES = {}  # an instruction's name: the function that gives its C

_SPECIAL = {
    "%tid.x": "t->id",
    "%ntid.x": "t->launch->threads",
    "%laneid": "(t->id % WARP_SIZE)",
    "global_smem": "0",  # shared addresses are offsets
    **{f"%ctaid.{axis}": f"t->program[{number}]" for number, axis in enumerate("xyz")},
    **{f"%nctaid.{axis}": f"t->launch->grid[{number}]" for number, axis in enumerate("xyz")},
}
_FLOATS = ("f16", "bf16", "f32", "f64")


def rule(*names):
    def register(function):
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def is_float(kind):
    return kind in _FLOATS


def bits_of(kind):
    return int(re.fullmatch(r"(?:[bsuf]|bf)(\d+)", kind)[1])


def c_integer(kind):
    """The C type that holds the bits of a PTX type."""
    if kind == "pred":
        return "_Bool"
    return f"{'int' if kind[0] == 's' else 'uint'}{bits_of(kind)}_t"


def elements(operand):
    return [element.strip() for element in operand.strip("{}").split(",")]


class Thread:
    def __init__(self):
        self.registers = {}
        self._pauses = 0

    def bits(self, operand):
        if operand in _SPECIAL:
            return _SPECIAL[operand]
        if re.fullmatch(r"0[fFdD][0-9A-Fa-f]{8,16}", operand):
            return f"0x{operand[2:]}ULL"
        if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|\d+)U?", operand):
            return f"({operand.rstrip('U')}ULL)"
        if not re.fullmatch(r"%[a-z]+\d+|_|[a-z]\w{0,7}", operand):  # inline PTX names its own
            raise NotImplementedError(operand)
        return f"r[{self.registers.setdefault(operand, len(self.registers))}]"

    def read(self, operand, kind):
        if operand.startswith("!"):
            return f"!{self.read(operand[1:], kind)}"
        if is_float(kind):
            return f"from_{kind}({self.bits(operand)})"
        return f"(({c_integer(kind)}){self.bits(operand)})"

    def sources(self, instruction):
        return [self.read(operand, instruction.type) for operand in instruction.operands[1:]]

    def write(self, operand, kind, value):
        encode = f"to_{kind}" if is_float(kind) else f"({c_integer(kind)})"
        return f"{self.bits(operand)} = {encode}({value});"

    def result(self, instruction, value, kind=None):
        return self.write(instruction.operands[0], kind or instruction.type, value)

    def address(self, operand):
        return " + ".join(self.bits(term.strip()) for term in operand.strip("[]").split("+"))

    def pause(self, why):
        """The function returns here, and its next call jumps back in."""
        self._pauses += 1
        return f"{{ t->resume_at = {self._pauses}; return {why}; case {self._pauses}:; }}"

    def exchange(self, value):
        """After this, `t->lanes` has the value of each thread of the warp."""
        return f"t->offered = {value};" + self.pause("AT_WARP_EXCHANGE")
