"""Instructions through which threads meet: memory, barriers and exchanges within a warp."""

from tests.emulated.ptx.thread import bits_of, c_integer, elements, is_float, rule

_FOLDS = {
    "add": "{0} + {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
}
_UPDATES = _FOLDS | {"exch": "{1}", "cas": "{0} == {1} ? {2} : {0}"}
_LANE = "(t->id % WARP_SIZE)"


@rule("ret")
def finish(thread, instruction):
    return "return FINISHED;"


@rule("bra")
def branch(thread, instruction):
    return f"goto {instruction.operands[0]};"


@rule("trap")
def trap(thread, instruction):
    return _fail("a trap", instruction)


@rule("fence", "membar", "createpolicy", "griddepcontrol", "prefetch")
def no_effect(thread, instruction):
    """Memory is sequentially consistent here, and has no caches."""
    return ""


@rule("bar", "barrier")
def barrier(thread, instruction):
    if "warp" in instruction.modifiers:
        return thread.exchange("0")
    return f"if (!{_is_removed('barrier', instruction)}) {thread.pause('AT_BARRIER')}"


@rule("ld")
def load(thread, instruction):
    targets, address = elements(instruction.operands[0]), instruction.operands[1]
    if "param" in instruction.modifiers:
        value = f"t->launch->parameters[{int(address.strip('[ ]').rpartition('_')[2])}]"
        return f"{thread.bits(*targets)} = ({c_integer(instruction.type)}){value};"
    moves = (f"{thread.bits(to)} = {_cell(instruction, n)};" for n, to in enumerate(targets))
    return _access(thread, instruction, address, len(targets), "".join(moves))


@rule("st")
def store(thread, instruction):
    address, sources = instruction.operands[0], elements(instruction.operands[1])
    moves = (f"{_cell(instruction, n)} = {thread.bits(one)};" for n, one in enumerate(sources))
    return _access(thread, instruction, address, len(sources), "".join(moves))


@rule("atom", "red")
def atomic(thread, instruction):
    kind, cell = instruction.type, _cell(instruction, 0)
    target, address, *arguments = ["_"] * (instruction.name == "red") + instruction.operands
    [operation] = _UPDATES.keys() & instruction.modifiers
    values = [thread.read(operand, kind) for operand in ("before", *arguments)]
    updated = f"{f'to_{kind}' if is_float(kind) else ''}({_UPDATES[operation].format(*values)})"
    before = thread.bits("before")
    read = f"{before} = {cell};"
    swap = f"__sync_bool_compare_and_swap(&{cell}, {before}, {updated})"
    whole = _access(thread, instruction, address, 1, f"do {read} while (!{swap});")
    split = "".join(
        _access(thread, instruction, address, 1, half) for half in (read, f"{cell} = {updated};")
    )
    either = f"if ({_is_removed('atomic', instruction)}) {{{split}}} else {{{whole}}}"
    is_kept = f"!{_is_removed('update', instruction)}"
    return f"if ({is_kept}) {{{either}}} {thread.bits(target)} = {before};"


@rule("shfl")
def shuffle(thread, instruction):
    _, value, lane, clamp, members = instruction.operands
    mode, lane = instruction.modifiers[1], thread.read(lane, "u32")
    _require(clamp == ("0" if mode == "up" else "31"))
    source = {
        "idx": lane,
        "bfly": f"{_LANE} ^ {lane}",
        "up": f"{_LANE} < {lane} ? {_LANE} : {_LANE} - {lane}",
    }[mode]
    taken = thread.result(instruction, f"t->lanes[({source}) % WARP_SIZE]")
    return _whole_warp(thread, instruction, members) + thread.exchange(thread.bits(value)) + taken


@rule("redux", "vote")
def reduce(thread, instruction):
    _, value, members = instruction.operands
    operation, offered = instruction.modifiers[1], thread.read(value, instruction.type)
    if operation == "ballot":
        offered = f"(uint32_t){thread.read(value, 'pred')} << {_LANE}"
    fold = _FOLDS[{"ballot": "or", "any": "or", "all": "and"}.get(operation, operation)]
    total, kind = thread.read("total", instruction.type), instruction.type
    step = thread.write("total", kind, fold.format(total, f"({c_integer(kind)})t->lanes[lane]"))
    return (
        _whole_warp(thread, instruction, members)
        + thread.exchange(offered)
        + thread.write("total", kind, "t->lanes[0]")
        + f"for (int lane = 1; lane < WARP_SIZE; lane++) {step}"
        + thread.result(instruction, total)
    )


@rule("ldmatrix", "stmatrix")
def move_matrices(thread, instruction):
    """Eight lanes each name a row of a matrix, and four lanes share each row's 16 bytes."""
    _require("trans" not in instruction.modifiers)
    is_load = instruction.name == "ldmatrix"
    registers, address = instruction.operands if is_load else reversed(instruction.operands)
    code = thread.exchange(thread.address(address))
    for matrix, register in enumerate(map(thread.bits, elements(registers))):
        word = f"((uint32_t *)(t->shared + t->lanes[{8 * matrix} + {_LANE} / 4]))[t->id % 4]"
        code += f"{register} = {word};" if is_load else f"{word} = {register};"
    return code + thread.exchange("0")


def _access(thread, instruction, address, count, moves):
    """Point `at` to the memory, and do the moves. Other warps may run after a global access."""
    if any(modifier.startswith("shared") for modifier in instruction.modifiers):
        return f"at = t->shared + (uint32_t)({thread.address(address)}); {moves}"
    _require("global" in instruction.modifiers)
    size = count * bits_of(instruction.type) // 8
    where = f'{thread.address(address)}, {size}, "{instruction.source_line}"'
    return f"at = t->launch->checked(t->launch, {where}); {moves}" + thread.pause("READY")


def _cell(instruction, number):
    return f"(({c_integer(instruction.type)} *)at)[{number}]"


def _is_removed(kind, instruction):
    return f't->launch->is_removed("{kind} {instruction.source_line}")'


def _whole_warp(thread, instruction, members):
    fail = _fail("an exchange within part of a warp is not emulated", instruction)
    return f"if ({thread.read(members, 's32')} != -1) {fail}"


def _fail(what, instruction):
    return f't->launch->fail(t->launch, "{what}", "{instruction.source_line}");'


def _require(is_supported):
    if not is_supported:
        raise NotImplementedError
