"""Instructions that only compute. Approximate ones are exact here, and all round to nearest."""

from tests.emulated.ptx.thread import bits_of, c_integer, elements, is_float, rule

_COMMON = {"add": "{0} + {1}", "sub": "{0} - {1}", "neg": "-{0}"}
_INTEGER = _COMMON | {
    "abs": "{0} < 0 ? -{0} : {0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    # A card does not trap on these, and masked lanes do divide by anything.
    "div": "{1} == 0 ? -1 : {1} + 1 == 0 && {1} < 0 ? -{0} : {0} / {1}",
    "rem": "{1} == 0 ? -1 : {1} + 1 == 0 && {1} < 0 ? 0 : {0} % {1}",
}
_FLOAT = _COMMON | {
    "abs": "fabs({0})",
    "copysign": "copysign({1}, {0})",
    "cos": "cos({0})",
    "div": "{0} / {1}",
    "ex2": "exp2({0})",
    "fma": "fma({0}, {1}, {2})",
    "lg2": "log2({0})",
    "max": "fmax({0}, {1})",
    "min": "fmin({0}, {1})",
    "mul": "{0} * {1}",
    "rcp": "1 / {0}",
    "rsqrt": "1 / sqrt({0})",
    "sin": "sin({0})",
    "sqrt": "sqrt({0})",
    "tanh": "tanh({0})",
}
_ORDERS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNSIGNED_ORDERS = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


@rule(*_INTEGER, *_FLOAT, "mad")
def formula(thread, instruction):
    name, sources = instruction.name, thread.sources(instruction)
    if is_float(instruction.type):
        value = _FLOAT[name].format(*sources)
        if "NaN" in instruction.modifiers:
            value = f"isunordered({sources[0]}, {sources[1]}) ? NAN : {value}"
        return thread.result(instruction, value)
    if name in ("mul", "mad"):
        return _multiply(thread, instruction)
    [kind] = instruction.modifiers  # no carry and no saturation
    return thread.result(instruction, _INTEGER[name].format(*sources), kind)


def _multiply(thread, instruction):
    part, kind = instruction.modifiers
    left, right, *_ = thread.sources(instruction)
    product = f"(unsigned __int128){left} * {right}"
    if part == "hi":
        product = f"({product} >> {bits_of(kind)})"
    if part == "wide":
        kind = f"{kind[0]}{2 * bits_of(kind)}"
    addend = [thread.read(operand, kind) for operand in instruction.operands[3:]]
    return thread.result(instruction, " + ".join([product, *addend]), kind)


@rule("not")
def invert(thread, instruction):
    [value] = thread.sources(instruction)
    return thread.result(instruction, ("!" if instruction.type == "pred" else "~") + value)


@rule("shl", "shr")
def shift(thread, instruction):
    value, by = thread.sources(instruction)[0], thread.read(instruction.operands[2], "u32")
    direction = "<<" if instruction.name == "shl" else ">>"
    return thread.result(instruction, f"(__int128){value} {direction} ({by} < 64 ? {by} : 64)")


@rule("shf")
def funnel_shift(thread, instruction):
    direction, mode, _ = instruction.modifiers
    low, high, by = thread.sources(instruction)
    both = f"({low} | (uint64_t){high} << 32)"
    by = f"({by} % 32)" if mode == "wrap" else f"({by} < 32 ? {by} : 32)"
    value = f"{both} << {by} >> 32" if direction == "l" else f"{both} >> {by}"
    return thread.result(instruction, value)


@rule("bfe")
def extract_field(thread, instruction):
    value, first, length = thread.sources(instruction)
    spare = f"({bits_of(instruction.type)} - {length})"
    at_top = f"({c_integer(instruction.type)})({value} >> {first} << {spare})"
    return thread.result(instruction, f"{at_top} >> {spare}")


@rule("bfi")
def insert_field(thread, instruction):
    field, into, first, length = thread.sources(instruction)
    mask = f"((((__int128)1 << {length}) - 1) << {first})"
    return thread.result(instruction, f"{into} & ~{mask} | {field} << {first} & {mask}")


@rule("popc", "clz")
def count_bits(thread, instruction):
    [value], width = thread.sources(instruction), bits_of(instruction.type)
    leading = f"{value} ? __builtin_clzll({value}) - {64 - width} : {width}"
    count = leading if instruction.name == "clz" else f"__builtin_popcountll({value})"
    return thread.result(instruction, count, "u32")


@rule("prmt")
def permute_bytes(thread, instruction):
    [kind], (low, high, choices) = instruction.modifiers, thread.sources(instruction)
    return thread.result(instruction, f"permuted({low} | (uint64_t){high} << 32, {choices})", kind)


@rule("setp")
def compare(thread, instruction):
    order, (left, right) = instruction.modifiers[0], thread.sources(instruction)
    unordered = f"isunordered({left}, {right})"
    if not is_float(instruction.type):
        value = f"{left} {(_ORDERS | _UNSIGNED_ORDERS)[order]} {right}"
    elif order in ("nan", "num"):
        value = f"{unordered} == {int(order == 'nan')}"
    else:  # a final u, as in ltu, makes it true of NaN
        value = f"{unordered} ? {int(order[-1] == 'u')} : {left} {_ORDERS[order[:2]]} {right}"
    return thread.result(instruction, value, "pred")


@rule("selp")
def select(thread, instruction):
    target, chosen, other, condition = map(thread.bits, instruction.operands)
    return f"{target} = {condition} ? {chosen} : {other};"


@rule("mov", "cvta")
def move(thread, instruction):
    """Braces on either side pack or unpack, with the lowest part first."""
    targets, sources = map(elements, instruction.operands)
    if len(targets) == len(sources):
        kind = f"b{bits_of(instruction.type)}" if is_float(instruction.type) else instruction.type
        return thread.result(instruction, thread.bits(*sources), kind)
    width = bits_of(instruction.type) // max(len(targets), len(sources))
    whole = " | ".join(
        f"(uint64_t){thread.read(source, f'b{width}' if sources[1:] else 'b64')} << {n * width}"
        for n, source in enumerate(sources)
    )
    kind = f"b{width}" if targets[1:] else instruction.type
    return f"scratch = {whole};" + "".join(
        thread.write(target, kind, f"scratch >> {n * width}") for n, target in enumerate(targets)
    )


@rule("cvt")
def convert(thread, instruction):
    *modes, to_kind, from_kind = instruction.modifiers
    _, source = instruction.operands
    value = thread.read(source, from_kind)
    for mode in modes:
        value = f"fmin(fmax({value}, 0), 1)" if mode == "sat" else value
        value = f"{_ROUNDINGS.get(mode, '')}({value})"
    if is_float(from_kind) and not is_float(to_kind):
        limit = c_integer(to_kind).removesuffix("_t").upper()
        value = f"saturated({value}, {f'{limit}_MIN' if to_kind[0] == 's' else 0}, {limit}_MAX)"
    return thread.result(instruction, value, to_kind)
