"""What a chunk of a batch has to compute of a loop or conditional, and the code that does so for one size."""

from collections.abc import Collection, Sequence

from fusel.analysis.trip_count import is_invariant, state_index
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.module import Computation, Instruction, post_order
from fusel.hlo.shape import Shape
from fusel.passes.inline import CONTROL_FLOW
from fusel.passes.parallel.building import corner, number
from fusel.passes.parallel.independence import CoupledError, Cuts, Part
from fusel.passes.parallel.slots import changing_elements

Element = tuple[int, int | None]  # Of a parameter, with the axis along which a part of it is taken.
_READS_IN_PLACE = (ops.DYNAMIC_SLICE, ops.GATHER)  # A part of their result is less than one of their operand.


class Region:
    """Each computation gets the parts that it reads, and then the position of the chunk's first member."""

    def __init__(self, control: Instruction, cuts: Cuts) -> None:
        self.control, self.cuts = control, cuts
        self.inner: dict[Instruction, Region] = {}
        self.sliced: set[Part] = set()  # Parts that are cut out of the whole value.
        axes = cuts.of(control)
        self.is_loop = control.op is ops.WHILE
        self.results = changing_elements(control) if self.is_loop else list(range(len(axes)))
        self.roots = [
            [(callee.root, None)]
            if self.is_loop and callee is control.called[0]
            else [(callee.root.operands[k], axes[k]) for k in self.results]
            for callee in control.called
        ]
        self._sources: dict[Part, list[Part]] = {}
        self.orders = [post_order(roots, self.sources) for roots in self.roots]
        read = [[element for part in order if (element := self._element(part))] for order in self.orders]
        if self.is_loop:
            read = [[*((k, axes[k]) for k in self.results), *read[0], *read[1]]]
        self.elements = [list(dict.fromkeys(each)) for each in read]  # For each tuple operand.
        sums = [
            x
            for order in self.orders
            for x, axis in order
            if _may_reorder(x) and (x, axis) not in self.sliced
        ]
        if len(set(sums)) < len(sums):
            raise CoupledError("a sum would be computed twice, in different orders")

    def inputs(self) -> list[Part]:
        tuples = self.control.operands[-len(self.elements) :]
        return [
            (x.operands[k], axis) for x, read in zip(tuples, self.elements, strict=True) for k, axis in read
        ]

    def sources(self, part: Part) -> list[Part]:
        if part not in self._sources:
            sources = self._find_sources(*part)
            self.sliced.update([part] if sources is None else [])
            self._sources[part] = [(part[0], None)] if sources is None else sources
        return self._sources[part]

    def _element(self, part: Part) -> Element | None:
        k = state_index(part[0])
        return None if k is None or part in self.sliced else (k, part[1])

    def _find_sources(self, x: Instruction, axis: int | None) -> list[Part] | None:
        is_as_cut = axis == self.cuts.of(x)[0]
        if (k := state_index(x)) is not None:
            return [] if is_as_cut or not self.is_loop or is_invariant(self.control, k) else None
        if x.op in CONTROL_FLOW:
            self.inner[x] = Region(x, self.cuts)
            return [(index, None) for index in x.operands[: x.op is ops.CONDITIONAL]] + self.inner[x].inputs()
        if x.op is ops.GET_TUPLE_ELEMENT:
            (source,) = x.operands
            if source.op is ops.WHILE and is_invariant(source, x.attrs.index):
                return [(source.operands[0].operands[x.attrs.index], axis)]
            if source.op in CONTROL_FLOW:
                return [(source, None)] if is_as_cut else None
            return [(source, axis)] if axis is None or self.cuts.batch.operand_axes(source, axis) else None
        if axis is None:  # Only a vote has an operand that is cut.
            return [(operand, self.cuts.of(operand)[0]) for operand in x.operands]
        needed = self.cuts.batch.operand_axes(x, axis)
        if needed is None or (not is_as_cut and x.op in _READS_IN_PLACE and needed[0] is not None):
            return None
        return list(zip(x.operands, needed, strict=True))

    def emit(
        self,
        b: Builder,
        operands: Sequence[Instruction],
        position: Instruction,
        size: int,
        in_place: Collection[int] = (),
    ) -> Instruction:
        """A tuple that starts with the `results`. `operands` are a conditional's index, and the `inputs`.

        The elements `in_place`, which the body only updates, stay whole, and each chunk updates its part.
        """
        indices, given = list(operands[: not self.is_loop]), iter(operands[not self.is_loop :])
        tuples = [b.pack([*(next(given) for _ in read), position]) for read in self.elements]
        updates = {self.control.called[1].root.operands[k] for k in in_place}

        def callee(n: int) -> Computation:
            which = 0 if self.is_loop else n

            def write(inner: Builder, parameter: Instruction) -> Instruction:
                *state, first = inner.unpack(parameter)
                values = _Values(
                    self, inner, dict(zip(self.elements[which], state, strict=True)), first, size
                )
                for part in self.orders[n]:
                    values.add(part, part[0] in updates)
                results = [values.made[root] for root in self.roots[n]]
                if not self.is_loop:
                    return inner.pack(results)
                return inner.pack([*results, *state[len(results) :], first]) if n else results[0]

            return build_computation(self.control.called[n].name, [tuples[which].shape], write)

        called = [callee(n) for n in range(len(self.control.called))]
        control = b.emit(self.control.op, *indices, *tuples, called=called)
        control.name, control.metadata = self.control.name, self.control.metadata
        return control


def _may_reorder(x: Instruction) -> bool:
    is_sum = x.called or x.op in (ops.DOT, ops.CONVOLUTION, ops.FFT, ops.CUSTOM_CALL)
    return bool(is_sum) and x.shape.leaves[0].dtype.is_float


def start_of(b: Builder, position: Instruction, shape: Shape, axis: int, count: int) -> Instruction:
    """Where the member at `position` begins in an array that holds `count` members."""
    run = shape.dims[axis] // count
    return position if run == 1 else b.emit(ops.MULTIPLY, position, number(b, run))


def slice_part(
    b: Builder, x: Instruction, axis: int, position: Instruction, size: int, cuts: Cuts
) -> Instruction:
    """The last chunk moves back to fit, and so repeats some members."""
    starts = corner(b, x.array.rank, axis, start_of(b, position, x.array, axis, cuts.batch.count))
    sizes = at.DynamicSlice(cuts.batch.part_shape(x.array, axis, size).dims)
    return b.emit(ops.DYNAMIC_SLICE, x, *starts, attrs=sizes)


class _Values:
    """Writes the parts of one computation."""

    def __init__(
        self, region: Region, b: Builder, state: dict[Element, Instruction], position: Instruction, size: int
    ) -> None:
        self.region, self.b, self.state, self.position, self.size = region, b, state, position, size
        self.made: dict[Part, Instruction] = {}

    def add(self, part: Part, is_in_place: bool) -> None:
        self.b.metadata = part[0].metadata
        self.made[part] = self._make(
            part, [self.made[source] for source in self.region.sources(part)], is_in_place
        )

    def _make(self, part: Part, operands: list[Instruction], is_in_place: bool) -> Instruction:
        (x, axis), region, b = part, self.region, self.b
        if axis is not None and part in region.sliced:
            return slice_part(b, operands[0], axis, self.position, self.size, region.cuts)
        if (k := state_index(x)) is not None:
            return self.state[k, axis]
        if x in region.inner:
            return region.inner[x].emit(b, operands, self.position, self.size)
        if x.op is ops.GET_TUPLE_ELEMENT:
            source, index = x.operands[0], x.attrs.index
            if source.op is ops.WHILE and is_invariant(source, index):
                return operands[0]
            return b.element(
                operands[0], region.inner[source].results.index(index) if source in region.inner else index
            )
        if axis is None:
            return b.computation.add(x.clone(operands))
        if is_in_place:
            start = start_of(b, self.position, x.array, axis, region.cuts.batch.count)
            operands[2 + axis] = b.convert(start, operands[2].array.dtype)
            return b.emit(x.op, *operands)
        return region.cuts.batch.emit_part(b, x, axis, self.size, operands)
