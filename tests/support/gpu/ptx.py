"""Translates PTX into functions of this CPU, following the PTX ISA's description of each instruction.

A kernel becomes `i64 kernel(frame, parameters)`, which runs one thread until it has to wait for others. It
then returns where it stopped: 0 at its end, an even number at a barrier and an odd one at a shuffle. All the
thread's registers are 8-byte slots of its frame, so the next call carries on from there.
"""

import re
from dataclasses import dataclass

STOP, THREAD, BLOCK, OFFERED, SOURCE_LANE, RECEIVED, CARRY, FIRST_REGISTER = range(8)  # A frame's slots.
READ, WRITE, ATOMIC = range(3)

_FUNCTION = re.compile(r"\.(entry|func)\s+(?:\(([^)]*)\)\s*)?(\w+)\s*\(([^)]*)\)([^{;]*)\{(.*?)\n\}", re.S)
_DATA = re.compile(r"\.global \.align \d+ \.b8 (\w+)\[(\d+)\](?: = \{(.*?)\})?;")
_ARRAY = re.compile(r"\.(shared|local) \.align \d+ \.b8\s+(\w+)\[(\d+)\]")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s]+")
_FLOATS = {16: "half", 32: "float", 64: "double"}
_INTEGER_TESTS = {"eq": "eq", "ne": "ne", "lt": "?lt", "le": "?le", "gt": "?gt", "ge": "?ge"}
_ROUNDINGS = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


@dataclass
class Entry:
    parameter_count: int
    most_threads: int
    slots: int
    shared_bytes: int


class Translation:
    """`machine` has the memory, and the function that checks each access to it."""

    def __init__(self, ptx, machine):
        ptx = re.sub(r"//.*", "", ptx)
        self.machine, self.entries, self.declarations = machine, {}, set()
        self.symbols = {}
        for name, size, content in _DATA.findall(ptx):
            data = bytes(map(int, content.split(","))) if content else b""
            self.symbols[name] = machine.allocate(int(size), data.ljust(int(size), b"\0"))
        functions = [_Function(self, *parts).text() for parts in _FUNCTION.findall(ptx)]
        self.text = "\n".join([*sorted(self.declarations), *functions])


def _names(declarations):
    return [declaration.split()[-1] for declaration in declarations.split(",") if declaration.strip()]


class _Function:
    def __init__(self, module, kind, result, name, parameters, directives, body):
        self.module, self.name, self.is_kernel = module, name, kind == "entry"
        self.parameters, self.result = _names(parameters), _names(result)
        self.directives, self.body = directives, body
        self.lines, self.slots, self.local_arrays, self.stops = [], {}, {}, []
        self.slot_count, self.shared_bytes = FIRST_REGISTER, 0

    def text(self):
        for number, name in enumerate(self.parameters):
            address = (
                self.emit(f"getelementptr i64, ptr %parameters, i64 {number}") if self.is_kernel else None
            )
            self.put(name, self.emit(f"load i64, ptr {address}") if address else f"%a{number}", "b64")
        for statement in re.sub(r"(\$\w+:)", r"\1;", self.body).split(";"):
            if statement := statement.lstrip(" \t\n{}").rstrip():
                self.translate(statement)
        body = "\n".join(self.lines)
        if not self.is_kernel:
            arguments = ", ".join(f"i64 %a{number}" for number in range(len(self.parameters)))
            start = f"%frame = alloca i64, i64 {self.slot_count}, align 64"
            return f"define internal i64 @{self.name}({arguments}) {{\n{start}\n{body}\nunreachable\n}}"
        threads = int(re.search(r"\.maxntid (\d+)", self.directives)[1])
        self.module.entries[self.name] = Entry(
            len(self.parameters), threads, self.slot_count, self.shared_bytes
        )
        cases = " ".join(f"i64 {stop}, label %after{stop}" for stop in self.stops)
        start = f"%stop = load i64, ptr %frame\nswitch i64 %stop, label %start [{cases}]\nstart:"
        return f"define i64 @{self.name}(ptr %frame, ptr %parameters) {{\n{start}\n{body}\nunreachable\n}}"

    # Values.

    def emit(self, text):
        self.lines.append(f"%t{len(self.lines)} = {text}")
        return f"%t{len(self.lines) - 1}"

    def intrinsic(self, name, type, *operands, suffix=None):
        """`operands` have the result's type, unless they say otherwise."""
        operands = [x if " " in x else f"{type} {x}" for x in operands]
        name = f"llvm.{name}.{suffix or {'float': 'f32', 'double': 'f64'}.get(type, type)}"
        self.module.declarations.add(f"declare {type} @{name}({', '.join(x.split()[0] for x in operands)})")
        return self.emit(f"call {type} @{name}({', '.join(operands)})")

    def slot(self, name):
        number = {"%tid.x": THREAD, "%ctaid.x": BLOCK}.get(name, name)
        if isinstance(number, str):
            if name not in self.slots:
                self.slots[name] = self.slot_count
                self.slot_count += 1
            number = self.slots[name]
        return self.emit(f"getelementptr i64, ptr %frame, i64 {number}")

    def get(self, operand, type):
        machine_type = _llvm(type)
        if operand in ("%globaltimer", "%clock64"):
            self.module.declarations.add("declare i64 @random()")
            return self.emit("call i64 @random()")
        if operand in self.local_arrays:
            return self.emit(f"ptrtoint ptr {self.slot(self.local_arrays[operand])} to i64")
        operand = self.module.symbols.get(operand, operand)
        if isinstance(operand, str) and re.fullmatch(r"0[fdFD][0-9A-Fa-f]{8,16}|-?\d+|0x\w+", operand):
            operand = int(operand[2:], 16) if operand[1:2] in tuple("fdFD") else int(operand.rstrip("U"), 0)
        elif isinstance(operand, str):
            return self.emit(f"load {machine_type}, ptr {self.slot(operand)}")
        bits = _bits(type)
        return self.emit(f"bitcast i{bits} {operand % 2**bits} to {machine_type}")

    def field(self, number, type):
        return self.emit(f"load {_llvm(type)}, ptr {self.slot(number)}")

    def put(self, name, value, type):
        """A register may be wider than the type, which says how to extend the value."""
        if type[0] == "f":
            value = self.emit(f"bitcast {_llvm(type)} {value} to i{_bits(type)}")
        self.lines.append(f"store i64 {self.resize(value, type, 64)}, ptr {self.slot(name)}")

    def resize(self, value, type, bits):
        if bits == _bits(type):
            return value
        how = "trunc" if bits < _bits(type) else "sext" if type[0] == "s" else "zext"
        return self.emit(f"{how} i{_bits(type)} {value} to i{bits}")

    def select(self, condition, type, if_true, if_false):
        return self.emit(f"select i1 {condition}, {type} {if_true}, {type} {if_false}")

    def begin_block(self, label):
        self.lines.append(f'"{label}":')

    # Statements.

    def translate(self, statement):
        if array := _ARRAY.match(statement):
            space, name, size = array.groups()
            if space == "shared":
                self.module.symbols[name], self.shared_bytes = self.module.machine.shared_address, int(size)
            else:
                self.local_arrays[name] = -(-self.slot_count // 8) * 8
                self.slot_count = self.local_arrays[name] + -(-int(size) // 8)
        elif statement.endswith(":"):
            self.lines.append(f'br label %"{statement[:-1]}"')
            self.begin_block(statement[:-1])
        elif guarded := re.fullmatch(r"@(!?)(\S+)\s+(.*)", statement, re.S):
            labels = [f"taken{len(self.lines)}", f"skipped{len(self.lines)}"]
            targets = ", ".join(f"label %{label}" for label in labels[:: -1 if guarded[1] else 1])
            self.lines.append(f"br i1 {self.get(guarded[2], 'pred')}, {targets}")
            self.begin_block(labels[0])
            self.translate(guarded[3])
            self.translate(f"{labels[1]}:")
        elif not statement.startswith("."):
            opcode, *operands = _OPERAND.findall(statement)
            name, *modes = opcode.split(".")
            if handler := getattr(self, f"do_{name}", None):
                handler(modes, *operands)
            else:
                compute = self.float_operation if modes[-1][0] == "f" else self.integer_operation
                self.put(operands[0], *compute(name, modes, operands[1:]))

    def leave(self, text):
        self.lines.append(text)
        self.begin_block(f"unreached{len(self.lines)}")

    def do_bra(self, modes, label):
        self.leave(f'br label %"{label}"')

    def do_brx(self, modes, index, table):
        *labels, last = _names(re.search(re.escape(table) + r":\s*\.branchtargets([^;]*)", self.body)[1])
        cases = " ".join(f'i32 {number}, label %"{label}"' for number, label in enumerate(labels))
        self.leave(f'switch i32 {self.get(index, "u32")}, label %"{last}" [{cases}]')

    def do_ret(self, modes):
        self.leave(f"ret i64 {self.get(self.result[0], 'b64') if self.result else 0}")

    def do_call(self, modes, result, callee, arguments):
        values = ", ".join(f"i64 {self.get(name, 'b64')}" for name in _names(arguments[1:-1]))
        self.put(result[1:-1], self.emit(f"call i64 @{callee}({values})"), "b64")

    def wait(self, is_shuffle):
        assert self.is_kernel
        self.stops.append(stop := 2 * len(self.stops) + 2 + is_shuffle)
        self.lines.append(f"ret i64 {stop}")
        self.begin_block(f"after{stop}")

    def do_bar(self, modes, number):
        assert (modes, number) == (["sync"], "0")
        self.wait(is_shuffle=False)

    def do_shfl(self, modes, result, value, distance, bound, members):
        assert members == "-1" and (modes[1], bound) in (("bfly", "31"), ("up", "0"))
        lane = self.emit(f"and i32 {self.field(THREAD, 'b32')}, 31")
        source = self.emit(
            f"{'xor' if modes[1] == 'bfly' else 'sub'} i32 {lane}, {self.get(distance, 'b32')}"
        )
        self.put(
            SOURCE_LANE, self.select(self.emit(f"icmp ult i32 {source}, 32"), "i32", source, lane), "b32"
        )
        self.put(OFFERED, self.get(value, "b32"), "b32")
        self.wait(is_shuffle=True)
        self.put(result, self.field(RECEIVED, "b32"), "b32")

    # Memory.

    def pointers(self, modes, operand, count, access):
        base, _, offset = operand[1:-1].partition("+")
        size = _bits(modes[-1]) // 8
        if "param" in modes:
            assert count == 1 and not offset
            return [self.slot(base)]
        address = self.emit(f"add i64 {self.get(base, 'b64')}, {offset or 0}")
        if "global" in modes or "shared" in modes:
            machine = self.module.machine
            arguments = (machine.state_address, address, count * size, access, int("shared" in modes))
            check = f"inttoptr (i64 {machine.check_address} to ptr)"
            address = self.emit(f"call i64 {check}({', '.join(f'i64 {x}' for x in arguments)})")
        first = self.emit(f"inttoptr i64 {address} to ptr")
        return [self.emit(f"getelementptr i8, ptr {first}, i64 {n * size}") for n in range(count)]

    def do_ld(self, modes, results, address):
        names = _names(results.strip("{}"))
        for name, pointer in zip(names, self.pointers(modes, address, len(names), READ), strict=True):
            self.put(name, self.emit(f"load {_llvm(modes[-1])}, ptr {pointer}, align 1"), modes[-1])

    def do_st(self, modes, address, values):
        names = _names(values.strip("{}"))
        for name, pointer in zip(names, self.pointers(modes, address, len(names), WRITE), strict=True):
            self.lines.append(f"store {_llvm(modes[-1])} {self.get(name, modes[-1])}, ptr {pointer}, align 1")

    def do_atom(self, modes, result, address, *operands):
        (pointer,), type = self.pointers(modes, address, 1, ATOMIC), modes[-1]
        self.put("old", self.emit(f"load {_llvm(type)}, ptr {pointer}"), type)
        if modes[-2] == "cas":
            old, expected, desired = (self.get(x, type) for x in ("old", *operands))
            new = self.select(
                self.emit(f"icmp eq {_llvm(type)} {old}, {expected}"), _llvm(type), desired, old
            )
        else:
            new, _ = self.integer_operation(modes[-2], [type], ["old", *operands])
        self.lines.append(f"store {_llvm(type)} {new}, ptr {pointer}")
        self.put(result, self.get("old", type), type)

    # Arithmetic.

    def do_cvta(self, modes, result, address):
        self.put(result, self.get(address, "b64"), "b64")

    def do_mov(self, modes, result, source):
        (type,) = modes
        sources, results = _names(source.strip("{}")), _names(result.strip("{}"))
        piece = _bits(type) // max(len(sources), len(results))
        if piece == _bits(type):
            self.put(result, self.get(source, type), type)
        elif len(sources) > 1:
            self.put(result, self.join([self.get(name, f"b{piece}") for name in sources], piece), type)
        else:
            whole = self.get(source, type)
            for number, name in enumerate(results):
                part = self.emit(f"lshr {_llvm(type)} {whole}, {number * piece}")
                self.put(name, self.resize(part, type, piece), f"b{piece}")

    def join(self, values, bits):
        """One integer of these, the first lowest."""
        total, whole = bits * len(values), "0"
        for number, value in enumerate(values):
            part = self.emit(f"shl i{total} {self.resize(value, f'b{bits}', total)}, {number * bits}")
            whole = self.emit(f"or i{total} {whole}, {part}")
        return whole

    def do_selp(self, modes, result, if_true, if_false, condition):
        values = (self.get(operand, modes[0]) for operand in (if_true, if_false))
        self.put(result, self.select(self.get(condition, "pred"), _llvm(modes[0]), *values), modes[0])

    def do_setp(self, modes, result, x, y):
        relation, type = modes
        if type[0] != "f":
            test = f"icmp {_INTEGER_TESTS[relation].replace('?', type[0])}"
        else:
            unordered = f"u{relation[:2]}" if relation.endswith("u") else f"o{relation}"
            test = "fcmp " + {"nan": "uno", "num": "ord"}.get(relation, unordered)
        self.put(result, self.emit(f"{test} {_llvm(type)} {self.get(x, type)}, {self.get(y, type)}"), "pred")

    def do_cvt(self, modes, result, operand):
        *rounding, to, source = modes
        value, old, new = self.get(operand, source), _llvm(source), _llvm(to)
        if rounding not in ([], ["rn"]):
            value = self.intrinsic(_ROUNDINGS["".join(rounding)], old, value)
        if source[0] != "f" and to[0] != "f":
            value = self.resize(value, source, _bits(to))
        elif source[0] != "f":
            value = self.emit(f"{source[0]}itofp {old} {value} to {new}")
        elif to[0] != "f":
            value = self.intrinsic(f"fpto{to[0]}i.sat", new, f"{old} {value}", suffix=f"{new}.{source}")
        elif to != source:
            value = self.emit(f"{'fpext' if _bits(to) > _bits(source) else 'fptrunc'} {old} {value} to {new}")
        self.put(result, value, to)

    def float_operation(self, name, modes, operands):
        """Arithmetic without `.rn` could be approximate, or contracted by the assembler, and is refused."""
        *flags, type = modes
        t, values = _llvm(type), [self.get(operand, type) for operand in operands]
        match name, flags:
            case (("add" | "sub" | "mul" | "div"), ["rn"]):
                return self.emit(f"f{name} {t} {values[0]}, {values[1]}"), type
            case "rcp", ["rn"]:
                return self.emit(f"fdiv {t} 1.0, {values[0]}"), type
            case (("fma" | "sqrt"), ["rn"]):
                return self.intrinsic(name, t, *values), type
            case (("neg" | "abs"), []):  # They are free to change a NaN, so here they do.
                x = (
                    self.emit(f"fneg {t} {values[0]}")
                    if name == "neg"
                    else self.intrinsic("fabs", t, *values)
                )
                nan = self.get(str(2 ** (_bits(type) - 1) - 1), type)
                return self.select(self.emit(f"fcmp uno {t} {x}, {x}"), t, nan, x), type
            case "copysign", []:
                return self.intrinsic(name, t, *values[::-1]), type
            case (("min" | "max"), ([] | ["NaN"])):
                return self.intrinsic(f"{name}imum" if flags else f"{name}imumnum", t, *values), type
        raise NotImplementedError(".".join([name, *modes]))

    def integer_operation(self, name, modes, operands):
        *flags, type = modes
        t, bits, sign = _llvm(type), _bits(type), "s" if type[0] == "s" else "u"
        if name in ("mul", "mad"):
            return self.multiply(flags, type, operands)
        x = self.get(operands[0], type)
        if name in ("shl", "shr"):  # A shift by the width or more is clamped.
            count = self.resize(
                self.intrinsic("umin", "i32", self.get(operands[1], "u32"), str(bits)), "u32", 2 * bits
            )
            how = "shl" if name == "shl" else "ashr" if sign == "s" else "lshr"
            return self.resize(
                self.emit(f"{how} i{2 * bits} {self.resize(x, type, 2 * bits)}, {count}"),
                f"b{2 * bits}",
                bits,
            ), type
        if name == "bfe":
            start, length = map(int, operands[1:])
            raised = self.emit(f"shl {t} {x}, {bits - start - length}")
            return self.emit(f"{'ashr' if sign == 's' else 'lshr'} {t} {raised}, {bits - length}"), type
        y = self.get(operands[1], type) if operands[1:] else None
        match name, flags:
            case (("add" | "sub" | "and" | "or" | "xor"), []):
                return self.emit(f"{name} {t} {x}, {y}"), type
            case (("add" | "sub" | "addc" | "subc"), ([] | ["cc"])):
                return self.with_carry(name, type, x, y), type
            case (
                ("div" | "rem"),
                [],
            ):  # A GPU does not trap; what it gives for a zero divisor is unspecified.
                traps = self.emit(f"icmp eq {t} {y}, 0")
                if sign == "s":
                    least, minus_one = (
                        self.emit(f"icmp eq {t} {v}, {n}") for v, n in ((x, -(2 ** (bits - 1))), (y, -1))
                    )
                    traps = self.emit(f"or i1 {traps}, {self.emit(f'and i1 {least}, {minus_one}')}")
                return self.emit(f"{sign}{name} {t} {x}, {self.select(traps, t, 123, y)}"), type
            case (("min" | "max"), []):
                return self.intrinsic(sign + name, t, x, y), type
            case "neg", []:
                return self.emit(f"sub {t} 0, {x}"), type
            case "not", []:
                return self.emit(f"xor {t} {x}, -1"), type
            case (("abs" | "clz"), []):
                return self.intrinsic({"clz": "ctlz"}.get(name, name), t, x, "i1 false"), type
            case "popc", []:
                return self.intrinsic("ctpop", t, x), type
            case "shf", [direction, "wrap"]:
                return self.intrinsic(f"fsh{direction}", t, y, x, self.get(operands[2], type)), type
            case "prmt", []:
                return self.permute(self.join([x, y], 32), int(operands[2].rstrip("U"), 0)), type
        raise NotImplementedError(".".join([name, *modes]))

    def multiply(self, flags, type, operands):
        bits, wide = _bits(type), f"{type[0]}{2 * _bits(type)}"
        x, y = (self.resize(self.get(operand, type), type, 2 * bits) for operand in operands[:2])
        product = self.emit(f"mul {_llvm(wide)} {x}, {y}")
        if flags == ["hi"]:
            product = self.emit(f"lshr {_llvm(wide)} {product}, {bits}")
        type = wide if flags == ["wide"] else type
        product = self.resize(product, wide, _bits(type))
        return self.emit(
            f"add {_llvm(type)} {product}, {self.get(operands[2], type) if operands[2:] else 0}"
        ), type

    def with_carry(self, name, type, x, y):
        bits, wide = _bits(type), f"i{2 * _bits(type)}"
        x, y = (self.resize(value, f"u{bits}", 2 * bits) for value in (x, y))
        carry = self.resize(self.field(CARRY, "pred"), "pred", 2 * bits) if name.endswith("c") else 0
        total = self.emit(f"{name[:3]} {wide} {self.emit(f'{name[:3]} {wide} {x}, {y}')}, {carry}")
        self.put(CARRY, self.resize(self.emit(f"lshr {wide} {total}, {bits}"), f"b{2 * bits}", 1), "pred")
        return self.resize(total, f"b{2 * bits}", bits)

    def permute(self, eight_bytes, selector):
        """Each digit of `selector` picks a byte; its top bit asks for that byte's sign instead."""
        picked = []
        for digit in (selector >> 4 * n & 15 for n in range(4)):
            byte = self.resize(self.emit(f"lshr i64 {eight_bytes}, {8 * (digit & 7)}"), "b64", 8)
            picked.append(self.emit(f"ashr i8 {byte}, {7 if digit & 8 else 0}"))
        return self.join(picked, 8)


def _bits(type):
    return 1 if type == "pred" else int(type[1:])


def _llvm(type):
    return _FLOATS[_bits(type)] if type[0] == "f" else f"i{_bits(type)}"
