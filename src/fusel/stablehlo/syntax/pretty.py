"""The pretty forms of operations. Each yields the same tree as the operation's generic form."""

from fusel.hlo.shape import AnyShape
from fusel.hlo.text.source import suggestion
from fusel.stablehlo.syntax.parser import Argument, Form, Parser
from fusel.stablehlo.syntax.scanner import token
from fusel.stablehlo.syntax.tree import Attributes, Operation, Program, Region, Signature, Value

_KEYWORD = token(r",?\s*+(\w++)\s*+=")
_FORMAT = token(r"e(\d{1,9})m(\d{1,9})")
_RANGE = token(r"(-?\d{1,19})\s*+:\s*+(-?\d{1,19})(?:\s*+:\s*+(-?\d{1,19}))?")
_VISIBILITY = token("public|private|nested")
_OPERATION_NAME = token(r"([\w.]++)")
_NOTHING = Signature((), ())

# The keywords of each operation, and the attributes that they stand for.
_ATTRIBUTE_NAMES = {
    "chlo.scan": {"dimension": "dimension"},
    "chlo.top_k": {"k": "k", "is_stable": "is_stable"},
    "sdy.propagation_barrier": {"allowed_direction": "allowed_direction"},
    "sdy.sharding_group": {"group_id": "group_id"},
    "stablehlo.broadcast": {"sizes": "broadcast_sizes"},
    "stablehlo.broadcast_in_dim": {"dims": "broadcast_dimensions"},
    "stablehlo.cholesky": {"lower": "lower"},
    "stablehlo.concatenate": {"dim": "dimension"},
    "stablehlo.dot": {"precision": "precision_config"},
    "stablehlo.dynamic_broadcast_in_dim": {"dims": "broadcast_dimensions"},
    "stablehlo.dynamic_iota": {"dim": "iota_dimension"},
    "stablehlo.dynamic_slice": {"sizes": "slice_sizes"},
    "stablehlo.einsum": {"config": "einsum_config"},
    "stablehlo.fft": {"type": "fft_type", "length": "fft_length"},
    "stablehlo.get_dimension_size": {"dim": "dimension"},
    "stablehlo.iota": {"dim": "iota_dimension"},
    "stablehlo.pad": {"low": "edge_padding_low", "high": "edge_padding_high", "interior": "interior_padding"},
    "stablehlo.reduce": {"dimensions": "dimensions"},
    "stablehlo.reverse": {"dims": "dimensions"},
    "stablehlo.rng": {"distribution": "rng_distribution"},
    "stablehlo.rng_bit_generator": {"algorithm": "rng_algorithm"},
    "stablehlo.set_dimension_size": {"dim": "dimension"},
    "stablehlo.transpose": {"dims": "permutation"},
    "stablehlo.unary_einsum": {"config": "einsum_config"},
}
_WINDOW_NAMES = {
    "stride": "window_strides",
    "pad": "padding",
    "lhs_dilate": "lhs_dilation",
    "rhs_dilate": "rhs_dilation",
    "reverse": "window_reversal",
}


def parse_program(text: str, path: str, has_unknown_sizes: bool = False) -> Program:
    parser = Parser(text, path, _FORMS, _plain)
    parser.has_unknown_sizes = has_unknown_sizes
    return parser.program()


def _plain(p: Parser, operation: Operation) -> Signature:
    """`%x, %y, keyword = value {attributes} : type`, which most operations use."""
    operation.operands = p.operands()
    if not p.at(":"):
        _keywords(p, operation)
    return _ending(p, operation)


def _keywords(p: Parser, operation: Operation) -> None:
    names = _ATTRIBUTE_NAMES.get(operation.name, {})
    while keyword := _keyword(p):
        if keyword not in names:
            raise p.error(f"{operation.name} has no '{keyword}'{suggestion(keyword, names)}", operation.start)
        operation.attributes[names[keyword]] = p.untyped_attribute()


def _keyword(p: Parser) -> str | None:
    found = p.match(_KEYWORD)
    if not found and p.accept(","):  # A comment follows the comma.
        found = p.require(_KEYWORD, "an operand or a keyword")
    return found[1] if found else None


def _ending(p: Parser, operation: Operation) -> Signature:
    """`{attributes} : type`. The type is a function's, or an abbreviation of it."""
    if not p.accept(":"):
        if p.at("{"):
            operation.attributes |= p.dictionary()
        p.expect(":")
    if p.at("("):
        return p.signature()
    types = tuple(p.separated(p.type))
    if p.accept("->"):
        return Signature(types, p.result_types())
    if operation.name in ("stablehlo.complex", "stablehlo.tuple"):
        return Signature(_shapes(operation.operands), types)
    if len(types) == 1:
        return Signature(types * len(operation.operands), types)
    if operation.name == "stablehlo.select":
        return Signature(types + types[1:], types[1:])
    return Signature(types, types)


def _shapes(values: list[Value]) -> tuple[AnyShape, ...]:
    return tuple(value.shape for value in values)


def _declared_attributes(p: Parser, operation: Operation) -> None:
    if p.accept("attributes"):
        operation.attributes |= p.dictionary()


def _module(p: Parser, operation: Operation) -> Signature:
    operation.name = "builtin.module"
    if p.at("@"):
        operation.attributes["sym_name"] = p.symbol()
    _declared_attributes(p, operation)
    operation.regions = [p.region()]
    return _NOTHING


def _function(p: Parser, operation: Operation) -> Signature:
    def result() -> AnyShape:
        shape = p.type()
        if p.at("{"):
            p.dictionary()
        return shape

    p.match(_VISIBILITY)
    name = p.symbol()
    arguments = p.enclosed("(", p.argument, ")")
    outputs: list[AnyShape] = []
    if p.accept("->"):
        outputs = p.enclosed("(", result, ")") if p.at("(") else [p.type()]
    operation.attributes = {
        "sym_name": name,
        "function_type": Signature(tuple(shape for (_, shape, _), _ in arguments), tuple(outputs)),
        "arg_attrs": [attributes for _, attributes in arguments],
    }
    _declared_attributes(p, operation)
    operation.regions = [p.region([argument for argument, _ in arguments]) if p.at("{") else Region()]
    return _NOTHING


def _return(p: Parser, operation: Operation) -> Signature:
    if operation.name == "return":
        operation.name = "func.return"
    if p.at("{"):
        p.dictionary()
    operation.operands = p.operands()
    if not operation.operands:
        return _NOTHING
    if p.at("{"):
        p.dictionary()
    p.expect(":")
    return Signature(tuple(p.separated(p.type)), ())


def _call(p: Parser, operation: Operation) -> Signature:
    operation.name = "func.call"
    operation.attributes["callee"] = p.symbol()
    operation.operands = p.enclosed_operands()
    return _ending(p, operation)


def _custom_call(p: Parser, operation: Operation) -> Signature:
    operation.attributes["call_target_name"] = p.symbol()
    operation.operands = p.enclosed_operands()
    return _ending(p, operation)


def _composite(p: Parser, operation: Operation) -> Signature:
    operation.attributes["name"] = p.string()
    operation.operands = p.operands()
    if p.accept("("):
        operation.regions = p.separated(p.region)
        p.expect(")")
    return _ending(p, operation)


def _constant(p: Parser, operation: Operation) -> Signature:
    if p.at("{"):
        operation.attributes = p.dictionary()
    operation.attributes["value"], shape = p.elements()
    return Signature((), (shape,))


def _compare(p: Parser, operation: Operation) -> Signature:
    operation.attributes["comparison_direction"] = p.word()
    p.expect(",")
    operation.operands = p.operands()
    if p.accept(","):
        operation.attributes["compare_type"] = p.word()
    return _ending(p, operation)


def _slice(p: Parser, operation: Operation) -> Signature:
    operation.operands = [p.operand()]
    ranges = p.enclosed("[", lambda: p.require(_RANGE, "a range such as '0:4'").groups("1"), "]")
    for field, name in enumerate(("start_indices", "limit_indices", "strides")):
        operation.attributes[name] = [int(bounds[field]) for bounds in ranges]
    return _ending(p, operation)


def _get_tuple_element(p: Parser, operation: Operation) -> Signature:
    operation.operands = [p.operand()]
    p.expect("[")
    operation.attributes["index"] = p.untyped_attribute()
    p.expect("]")
    return _ending(p, operation)


def _reduce_precision(p: Parser, operation: Operation) -> Signature:
    operation.operands = [p.operand()]
    for literal in (",", "format", "="):
        p.expect(literal)
    exponent, mantissa = p.require(_FORMAT, "a format such as 'e8m7'").groups()
    operation.attributes = {"exponent_bits": int(exponent), "mantissa_bits": int(mantissa)}
    return _ending(p, operation)


def _barrier(p: Parser, operation: Operation) -> Signature:
    if p.at("{"):
        operation.attributes = p.dictionary()
    return _NOTHING if p.accept("()") else _plain(p, operation)


def _dot_general(p: Parser, operation: Operation) -> Signature:
    operation.operands = p.operands()
    numbers: Attributes = {}
    while keyword := _keyword(p):
        if keyword in ("batching_dims", "contracting_dims"):
            role = keyword.removesuffix("_dims")
            numbers[f"lhs_{role}_dimensions"] = p.untyped_attribute()
            p.expect("x")
            numbers[f"rhs_{role}_dimensions"] = p.untyped_attribute()
        elif keyword == "precision":
            operation.attributes["precision_config"] = p.untyped_attribute()
        elif keyword == "algorithm":
            p.skip_brackets()
        else:
            raise p.error(f"dot_general has no '{keyword}'", operation.start)
    operation.attributes["dot_dimension_numbers"] = numbers
    return _ending(p, operation)


def _convolution(p: Parser, operation: Operation) -> Signature:
    operation.operands = p.enclosed_operands()
    p.expect("dim_numbers")
    p.expect("=")
    operation.attributes["dimension_numbers"] = p.convolution_axes()
    for literal in (",", "window", "="):
        p.expect(literal)
    start = p.position
    for keyword, value in p.dictionary().items():
        if keyword not in _WINDOW_NAMES:
            raise p.error(f"a window has no '{keyword}'", start)
        operation.attributes[_WINDOW_NAMES[keyword]] = value
    return _ending(p, operation)


def _reduce(p: Parser, operation: Operation) -> Signature:
    """`(%x init: %zero) applies stablehlo.add across dimensions = [0] : type`, or with a `reducer`."""

    def pair() -> tuple[Value, Value]:
        p.expect("(")
        operand = p.operand()
        p.expect("init")
        p.expect(":")
        initial = p.operand()
        p.expect(")")
        return operand, initial

    pairs = p.separated(pair)
    operation.operands = [operand for operand, _ in pairs] + [initial for _, initial in pairs]
    applied = p.require(_OPERATION_NAME, "an operation") if p.accept("applies") else None
    p.expect("across")
    _keywords(p, operation)
    signature = _ending(p, operation)
    if applied:
        operation.regions = [_applying(applied[1], applied.start(), pairs[0][1])]
        return signature
    p.expect("reducer")
    arguments: list[list[Argument]] = [p.arguments() for _ in pairs]
    if any(len(both) != 2 for both in arguments):
        raise p.error("a reducer takes its arguments in pairs", operation.start)
    operation.regions = [p.region([both[side] for side in (0, 1) for both in arguments])]
    return signature


def _applying(name: str, start: int, initial: Value) -> Region:
    """The region that applies one binary operation to two values of the type of `initial`."""
    x, y, result = (Value(initial.shape, initial.depth + 1) for _ in range(3))
    body = Operation(name, start, [x, y], {}, [], [result])
    return Region([x, y], [body, Operation("stablehlo.return", start, [result], {}, [], [])])


def _while(p: Parser, operation: Operation) -> Signature:
    def binding() -> str:
        name = p.new_name()
        p.expect("=")
        operation.operands.append(p.operand())
        return name

    names = p.enclosed("(", binding, ")")
    types = tuple(p.separated(p.type)) if p.accept(":") else ()
    _declared_attributes(p, operation)
    arguments = [(name, value.shape, None) for name, value in zip(names, operation.operands, strict=True)]
    for keyword in ("cond", "do"):
        p.expect(keyword)
        operation.regions.append(p.region(arguments))
    return Signature(types, types)


def _top_k(p: Parser, operation: Operation) -> Signature:
    p.expect("(")
    operation.operands = [p.operand()]
    _keywords(p, operation)
    p.expect(")")
    return _ending(p, operation)


def _scan(p: Parser, operation: Operation) -> Signature:
    inputs = p.enclosed_operands()
    p.expect("inits")
    carries = p.enclosed_operands()
    operation.operands = inputs + carries
    operation.attributes["operandSegmentSizes"] = [len(inputs), len(carries)]
    _keywords(p, operation)
    _declared_attributes(p, operation)
    operation.regions = [p.region()]
    return _ending(p, operation)


def _mesh(p: Parser, operation: Operation) -> Signature:
    operation.attributes["sym_name"] = p.symbol()
    p.expect("=")
    operation.attributes["mesh"] = p.opaque()
    if p.at("{"):
        operation.attributes |= p.dictionary()
    return _NOTHING


def _annotation(p: Parser, operation: Operation) -> Signature:
    """`%x <sharding> : type` or `%x keyword=value : type`."""
    operation.operands = [p.operand()]
    if p.at("<"):
        p.skip_brackets()
    _keywords(p, operation)
    signature = _ending(p, operation)
    return Signature(signature.inputs, ()) if operation.name == "sdy.sharding_group" else signature


def _sharded_computation(p: Parser, operation: Operation) -> Signature:
    """`<"name">(operands) keyword=[...] (arguments) { region } : type`."""
    if p.at("<"):
        p.skip_brackets()
    operation.operands = p.enclosed_operands()
    while keyword := _keyword(p):
        operation.attributes[keyword] = p.opaque()
    operation.regions = [p.region(p.arguments())]
    return _ending(p, operation)


_FORMS: dict[str, Form] = {
    "builtin.module": _module,
    "call": _call,
    "chlo.constant": _constant,
    "chlo.scan": _scan,
    "chlo.top_k": _top_k,
    "func.call": _call,
    "func.func": _function,
    "func.return": _return,
    "module": _module,
    "return": _return,
    "sdy.constant": _constant,
    "sdy.manual_computation": _sharded_computation,
    "sdy.mesh": _mesh,
    "sdy.named_computation": _sharded_computation,
    "sdy.propagation_barrier": _annotation,
    "sdy.reshard": _annotation,
    "sdy.return": _return,
    "sdy.sharding_constraint": _annotation,
    "sdy.sharding_group": _annotation,
    "stablehlo.compare": _compare,
    "stablehlo.composite": _composite,
    "stablehlo.constant": _constant,
    "stablehlo.convolution": _convolution,
    "stablehlo.custom_call": _custom_call,
    "stablehlo.dot_general": _dot_general,
    "stablehlo.get_tuple_element": _get_tuple_element,
    "stablehlo.optimization_barrier": _barrier,
    "stablehlo.reduce": _reduce,
    "stablehlo.reduce_precision": _reduce_precision,
    "stablehlo.return": _return,
    "stablehlo.slice": _slice,
    "stablehlo.while": _while,
}
