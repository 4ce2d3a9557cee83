"""Memory, vector and call instructions, on top of `Function`."""

from collections.abc import Sequence

from fusel.native.function import Function
from fusel.native.types import BOOL, POINTER, S16, S32, S64, U8, Kind, Type, machine_type
from fusel.native.value import Operand, Value


class Builder(Function):
    """A function under construction. Offsets count elements, and need only an element's alignment."""

    # Memory.

    def stack(self, byte_size: int, alignment: int = 32) -> Value:
        """Memory that lives as long as this call. Accessed at constant offsets only, it becomes registers."""
        return self.allocate(f"[{byte_size} x i8], align {alignment}")

    def address(self, pointer: Value, offset: Value | int, element: Type = U8) -> Value:
        """The address `offset` elements on; a vector of offsets gives a vector of addresses."""
        if isinstance(offset, int) and offset == 0:
            return pointer
        start = f"getelementptr {element.scalar.text}, {pointer.type.text} {pointer.ref}"
        if isinstance(offset, int):
            return self.pure(pointer.type, f"{start}, i64 {offset}", pointer)
        type = pointer.type if pointer.type.lanes >= offset.type.lanes else POINTER.vector(offset.type.lanes)
        offset = offset if offset.type.is_signed else offset.to(S64)
        address = self.pure(type, f"{start}, {offset.type.text} {offset.ref}", pointer, offset)
        multiple = offset.region.multiples.get(offset.ref)
        if multiple and pointer.region.depth < offset.region.depth and type is POINTER:
            multiple.addresses[address.ref] = pointer, element.scalar
        return address

    def snapshot(self) -> Value:
        """Marks this point for `load(..., since=)`."""
        return Value(self, BOOL, self.fresh_label(), self.region)

    def load(
        self, type: Type, pointer: Value, offset: Value | int = 0, *, since: Value | None = None
    ) -> Value:
        """With `since`, the caller promises that the memory has not changed after that snapshot.

        Such a load is numbered and hoisted like arithmetic.
        """
        address = self.address(pointer, offset, type)
        text = f"load {type.text}, ptr {address.ref}, align {type.element_bytes}"
        if since is None:
            return self.effect(type, text)
        return self.pure(type, text, address, since, key=since.ref)

    def store(self, value: Value, pointer: Value, offset: Value | int = 0) -> None:
        type = value.type
        address = self.address(pointer, offset, type)
        self.statement(f"store {type.text} {value.ref}, ptr {address.ref}, align {type.element_bytes}")

    def copy(self, destination: Value, source: Value, byte_size: Value | int) -> None:
        self.call(
            "llvm.memcpy.p0.p0.i64", None, destination, source, self.coerce(byte_size, S64), self._false
        )

    def fill(self, destination: Value, byte: int, byte_size: Value | int) -> None:
        size = self.coerce(byte_size, S64)
        self.call("llvm.memset.p0.i64", None, destination, self.constant(U8, byte), size, self._false)

    def prefetch(self, address: Value, *, is_near: bool = True, is_written: bool = False) -> None:
        """Start reading a line into the nearest cache, or else the second; any address is allowed."""
        self.unit.declare("llvm.prefetch.p0", (POINTER, S32, S32, S32), None)
        hints = f"i32 {int(is_written)}, i32 {2 + is_near}, i32 1"
        self.statement(f"call void @llvm.prefetch.p0(ptr {address.ref}, {hints})")

    @property
    def _false(self) -> Value:
        return self.constant(BOOL, False)

    # Atomics. Orderings are LLVM's: monotonic, acquire, release, acq_rel, seq_cst.

    def atomic_load(self, type: Type, address: Value, ordering: str = "seq_cst") -> Value:
        return self.effect(type, f"load atomic {type.text}, {address} {ordering}, align {type.element_bytes}")

    def atomic_store(self, value: Value, address: Value, ordering: str = "seq_cst") -> None:
        self.statement(f"store atomic {value}, {address} {ordering}, align {value.type.element_bytes}")

    def atomic_update(self, operation: str, address: Value, value: Value, ordering: str = "seq_cst") -> Value:
        """Apply one of LLVM's `atomicrmw` operations, and return the old value."""
        return self.effect(value.type, f"atomicrmw {operation} {address}, {value} {ordering}")

    def compare_exchange(self, address: Value, expected: Value, desired: Value) -> Value:
        """Whether the exchange took place."""
        pair = self.effect(BOOL, f"cmpxchg {address}, {expected}, {desired} seq_cst seq_cst")
        return self.effect(BOOL, f"extractvalue {{{expected.type.text}, i1}} {pair.ref}, 1")

    # Vectors.

    def lane(self, vector: Value, index: Value | int) -> Value:
        """One lane; every lane of a scalar is the scalar."""
        if vector.type.lanes == 1:
            return vector
        if vector.constant is not None:
            return self.constant(vector.type.scalar, vector.constant)
        position = self.constant(S32, index) if isinstance(index, int) else index
        return self.pure(vector.type.scalar, f"extractelement {vector}, {position}", vector, position)

    def pack(self, scalars: Sequence[Value]) -> Value:
        """The vector of these lanes."""
        if len(scalars) == 1:
            return scalars[0]
        vector = self.poison(scalars[0].type.vector(len(scalars)))
        for index, scalar in enumerate(scalars):
            vector = self.pure(vector.type, f"insertelement {vector}, {scalar}, i32 {index}", vector, scalar)
        return vector

    def shuffle(self, x: Value, y: Value | None, lanes: Sequence[int]) -> Value:
        """Pick `lanes` from `x` followed by `y`, which are vectors of one type."""
        if len(lanes) == 1:
            source = x if y is None or lanes[0] < x.type.lanes else y
            return self.lane(source, lanes[0] % x.type.lanes)
        if x.type.lanes == 1:
            return self.pack([x if y is None or lane == 0 else y for lane in lanes])
        other = self.poison(x.type) if y is None else y
        if self.unit.target.has("avx512bw") and _scatters_bytes(x.type, lanes):
            return self._shuffle_bytes(x, other, lanes)
        mask = self.constant(S32.vector(len(lanes)), lanes)
        return self.pure(x.type.vector(len(lanes)), f"shufflevector {x}, {other}, {mask}", x, other)

    def _shuffle_bytes(self, x: Value, y: Value, lanes: Sequence[int]) -> Value:
        """LLVM 22 can split such a shuffle into two, one of which leads back to it, for ever."""
        count, type = x.type.lanes, x.type.vector(len(lanes))
        if not (self.unit.target.has("avx512vbmi") and type.bits == 8 and max(count, len(lanes)) <= 64):
            return self.shuffle(x.to(S16), y.to(S16), lanes).to(type.scalar)
        x, y = (self._resize(operand, 64) for operand in (x, y))
        picks = [lane if lane < count else lane - count + 64 for lane in lanes] + [0] * (64 - len(lanes))
        picked = self.pure_call(
            "llvm.x86.avx512.vpermi2var.qi.512", x.type, x, self.constant(x.type, picks), y
        )
        return self._resize(picked, len(lanes))

    def _resize(self, vector: Value, lanes: int) -> Value:
        """The first lanes, followed by poison if there are too few."""
        if vector.type.lanes == lanes:
            return vector
        picks = ", ".join(f"i32 {n if n < vector.type.lanes else 'poison'}" for n in range(lanes))
        text = f"shufflevector {vector}, {self.poison(vector.type)}, {S32.vector(lanes).text} <{picks}>"
        return self.pure(vector.type.vector(lanes), text, vector)

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """The columns of a square of vectors whose side is a power of two.

        Lanes are interleaved within 128-bit groups first, then whole groups are exchanged, since those are
        the shuffles that take one instruction.
        """
        side = len(rows)
        group = min(side, 128 // rows[0].type.bits)
        result = list(rows)
        for _ in range(group.bit_length() - 1):
            halves = [
                [base + half + n // 2 + n % 2 * side for base in range(0, side, group) for n in range(group)]
                for half in (0, group // 2)
            ]
            result = [
                self.shuffle(result[first + n // 2], result[first + n // 2 + group // 2], halves[n % 2])
                for first in range(0, side, group)
                for n in range(group)
            ]
        while group < side:
            low = [n - group + side if n & group else n for n in range(side)]
            high = [lane + group for lane in low]
            result = [
                self.shuffle(result[n & ~group], result[n | group], high if n & group else low)
                for n in range(side)
            ]
            group *= 2
        return result

    def mask_bits(self, mask: Value) -> Value:
        """The lanes of a boolean vector as the bits of one unsigned integer, lane 0 lowest."""
        return self.reinterpret(mask, machine_type(Kind.UNSIGNED, mask.type.lanes, 1))

    def any(self, mask: Value) -> Value:
        return mask if mask.type.lanes == 1 else self.mask_bits(mask).ne(0)

    def all(self, mask: Value) -> Value:
        return mask if mask.type.lanes == 1 else self.mask_bits(mask).eq(-1)

    # Calls.

    def intrinsic(self, name: str, *operands: Operand, flags: Sequence[bool] = ()) -> Value:
        """A pure `llvm.NAME` whose operands and result have one type, such as `sqrt` or `ctlz`."""
        values = self.unify(*operands)
        type = values[0].type
        arguments = [*values, *(self.constant(BOOL, flag) for flag in flags)]
        return self.pure_call(f"llvm.{name}.{type.suffix}", type, *arguments)

    def multiply_add(self, x: Operand, y: Operand, z: Operand) -> Value:
        """x * y + z, rounded once where the target can."""
        x, y, z = self.unify(x, y, z)
        type = x.type
        return self.pure_call(f"llvm.fmuladd.{type.suffix}", type, x, y, z) if type.is_float else x * y + z

    def minimum(self, x: Operand, y: Operand) -> Value:
        """`x if x < y else y`, which is one instruction for floats too."""
        return self.select(self.compare("<", x, y), x, y)

    def maximum(self, x: Operand, y: Operand) -> Value:
        """`x if x > y else y`."""
        return self.select(self.compare(">", x, y), x, y)

    def pure_call(self, callee: str, result: Type, *arguments: Value) -> Value:
        return self.pure(result, self._call_text(callee, result, arguments), *arguments)

    def call(self, callee: str | Value, result: Type | None, *arguments: Value) -> Value:
        """Call a function by address or by name; a name that the unit does not define is imported."""
        text = self._call_text(callee, result, arguments)
        if result is not None:
            return self.effect(result, text)
        self.statement(text)
        return self.poison(BOOL)

    def _call_text(self, callee: str | Value, result: Type | None, arguments: Sequence[Value]) -> str:
        if isinstance(callee, str):
            self.unit.declare(callee, [argument.type for argument in arguments], result)
        ref = f"@{callee}" if isinstance(callee, str) else callee.ref
        listed = ", ".join([f"{argument.type.text} {argument.ref}" for argument in arguments])
        return f"call {result.text if result else 'void'} {ref}({listed})"


def _scatters_bytes(type: Type, lanes: Sequence[int]) -> bool:
    """Whether a shuffle of more than 32 bytes moves some between groups of 16, other than as whole groups."""
    if type.bits > 8 or max(type.lanes, len(lanes)) <= 32:
        return False
    sources = [lane % type.lanes for lane in lanes]
    stays = all(source // 16 == n // 16 for n, source in enumerate(sources))
    is_whole = all(
        lane == lanes[n - n % 16] + n % 16 and sources[n] % 16 == n % 16 for n, lane in enumerate(lanes)
    )
    return not (stays or is_whole)
