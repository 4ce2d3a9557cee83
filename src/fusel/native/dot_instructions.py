"""Instructions that multiply the narrow elements of two 32-bit words, and add all the products to a lane."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fusel.native.types import F32, S16, S32, U8, U32, Kind, Type

if TYPE_CHECKING:
    from fusel.native.builder import Builder
    from fusel.native.value import Value


@dataclass(frozen=True, repr=False)
class DotInstruction:
    name: str
    factors: tuple[str, str]  # Their element types, as HLO names them.
    features: tuple[str, ...]  # Any one of them brings it.
    # By lanes. All take words here; LLVM upgrades a declaration whose operand types it has since refined.
    intrinsics: tuple[tuple[int, str], ...]
    adds: bool = True  # Or else it only gives the sum of the products.

    @property
    def group(self) -> int:
        """The elements in a word."""
        return 4 if self.factors[0].endswith("8") else 2

    def __repr__(self) -> str:
        return self.name


def _x86(template: str) -> tuple[tuple[int, str], ...]:
    return tuple((bits // 32, f"llvm.x86.{template}.{bits}") for bits in (128, 256, 512))


_PMADDWD = (
    (4, "llvm.x86.sse2.pmadd.wd"),
    (8, "llvm.x86.avx2.pmadd.wd"),
    (16, "llvm.x86.avx512.pmaddw.d.512"),
)

VDPBF16PS = DotInstruction("vdpbf16ps", ("bf16", "bf16"), ("avx512bf16",), _x86("avx512bf16.dpbf16ps"))
VPDPBUSD = DotInstruction("vpdpbusd", ("u8", "s8"), ("avx512vnni", "avxvnni"), _x86("avx512.vpdpbusd"))
VPMADDWD = DotInstruction("vpmaddwd", ("s16", "s16"), ("sse2",), _PMADDWD, adds=False)
SDOT = DotInstruction("sdot", ("s8", "s8"), ("dotprod",), ((4, "llvm.aarch64.neon.sdot.v4i32.v16i8"),))
UDOT = DotInstruction("udot", ("u8", "u8"), ("dotprod",), ((4, "llvm.aarch64.neon.udot.v4i32.v16i8"),))
BFDOT = DotInstruction("bfdot", ("bf16", "bf16"), ("bf16",), ((4, "llvm.aarch64.neon.bfdot.v4f32.v16i8"),))
DOT_INSTRUCTIONS = (VDPBF16PS, VPDPBUSD, SDOT, UDOT, BFDOT, VPMADDWD)  # Those that do more come first.

_BFLOATS = Type(Kind.FLOAT, 16, 8)  # A register of bfloat16, on which no arithmetic is done.
_BFLOATS.text, _BFLOATS.suffix = "<8 x bfloat>", "v8bf16"


def add_products(f: Builder, instruction: DotInstruction, total: Value, x: Value, y: Value) -> Value:
    """Where the target lacks the instruction, plain arithmetic stands in, so any machine can test it."""
    lanes, target = total.type.lanes, f.unit.target
    if not any(map(target.has, instruction.features)):
        return _expanded(f, instruction, total, f.splat(x, lanes), f.splat(y, lanes))
    if not target.is_x86 and x.type.lanes != y.type.lanes:  # Arm's factors have one type, and so commute.
        x, y = (x, y) if y.type.lanes == 1 else (y, x)
        y = _by_lane(f, instruction, y, lanes)
    x, y = f.splat(x, lanes), f.splat(y, lanes)
    widest = 16 if target.has("avx512bw") else 8 if target.has("avx2") else 4
    usable = [pair for pair in instruction.intrinsics if pair[0] <= widest]
    size, name = next((pair for pair in usable if pair[0] >= lanes), usable[-1])
    sums = [
        _call(f, instruction, name, *(_lanes(f, value, start, size) for value in (total, x, y)))
        for start in range(0, lanes, size)
    ]
    while len(sums) > 1:
        pairs = zip(sums[::2], [*sums[1::2], sums[-1]], strict=False)
        sums = [f.shuffle(low, high, range(2 * low.type.lanes)) for low, high in pairs]
    return _lanes(f, sums[0], 0, lanes)


def _by_lane(f: Builder, instruction: DotInstruction, word: Value, lanes: int) -> Value:
    """A word in every lane, in the form that Arm's instructions read from one lane of a register.

    LLVM would spread it as it is loaded, which takes an addition and a turn in a vector pipe.
    """
    type, bits = F32.vector(4), word.bitcast(F32)
    hidden = f.pure(type, f"insertelement {type.text} poison, {bits}, i32 0", bits)
    # LLVM cannot see through the fence, and matches `bfdot` only if that has the factors' own type.
    hidden = f.intrinsic(
        "arithmetic.fence", f.reinterpret(hidden, _BFLOATS if instruction is BFDOT else type)
    )
    hidden = f.reinterpret(hidden, type if instruction is BFDOT else S32.vector(4))
    return f.shuffle(hidden, None, [0] * lanes).bitcast(word.type)


def _lanes(f: Builder, value: Value, start: int, count: int) -> Value:
    """Past the end, the last lane is repeated."""
    if (start, count) == (0, value.type.lanes):
        return value
    return f.shuffle(value, None, [min(start + lane, value.type.lanes - 1) for lane in range(count)])


def _call(f: Builder, instruction: DotInstruction, name: str, total: Value, x: Value, y: Value) -> Value:
    if not instruction.adds:
        return total + f.pure_call(name, total.type, x.bitcast(S16), y.bitcast(S16))
    if name.endswith("v16i8"):
        x, y = x.bitcast(U8), y.bitcast(U8)
    return f.pure_call(name, total.type, total, x, y)


def _expanded(f: Builder, instruction: DotInstruction, total: Value, x: Value, y: Value) -> Value:
    bits = 32 // instruction.group

    def element(word: Value, number: int, dtype: str) -> Value:
        on_top = word << (32 - bits * (number + 1))
        if dtype == "bf16":
            return (on_top & 0xFFFF0000).bitcast(F32)
        return (on_top.bitcast(S32 if dtype[0] == "s" else U32) >> (32 - bits)).bitcast(S32)

    for number in range(instruction.group):
        left, right = (
            element(w, number, dtype) for w, dtype in zip((x, y), instruction.factors, strict=True)
        )
        total = f.multiply_add(left, right, total)
    return total
