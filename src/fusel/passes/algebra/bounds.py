"""Rules that follow from the ranges of integers: they remove index wrapping and bounds checks."""

from fusel.analysis.ranges import Ranges, is_integral
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder
from fusel.hlo.module import Instruction
from fusel.passes.rewrite import Rule, rule


def range_rules(ranges: Ranges) -> tuple[Rule, ...]:
    @rule(ops.COMPARE, ops.DIVIDE, ops.SHIFT_RIGHT_LOGICAL, ops.SIGN)
    def fold_single_value(b: Builder, x: Instruction) -> Instruction | None:
        """An operation whose range is one value -> that value"""
        if not is_integral(x.operands[0]):
            return None
        low, high = ranges[x]
        return b.full(x.array, low) if low == high else None

    @rule(ops.MAXIMUM, ops.MINIMUM)
    def decide_extremum(b: Builder, extremum: Instruction) -> Instruction | None:
        """max(i, j) -> j where i <= j"""
        for small, large in (extremum.operands, extremum.operands[::-1]) if is_integral(extremum) else ():
            if ranges[small].high <= ranges[large].low:
                return large if extremum.op is ops.MAXIMUM else small
        return None

    @rule(ops.CLAMP)
    def drop_clamp(b: Builder, clamp: Instruction) -> Instruction | None:
        """clamp(low, i, high) -> i where low <= i <= high"""
        low, i, high = clamp.operands
        is_inside = (
            is_integral(i) and ranges[low].high <= ranges[i].low and ranges[i].high <= ranges[high].low
        )
        return i if is_inside else None

    @rule(ops.REMAINDER)
    def drop_remainder(b: Builder, remainder: Instruction) -> Instruction | None:
        """i % n -> i where 0 <= i < n"""
        i, n = remainder.operands
        return i if is_integral(i) and ranges[i].low >= 0 and ranges[i].high < ranges[n].low else None

    @rule(ops.ABS)
    def drop_abs(b: Builder, magnitude: Instruction) -> Instruction | None:
        """abs(i) -> i where 0 <= i"""
        (i,) = magnitude.operands
        return i if is_integral(i) and ranges[i].low >= 0 else None

    return fold_single_value, decide_extremum, drop_clamp, drop_remainder, drop_abs
