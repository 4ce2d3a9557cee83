"""TensorLists and Optionals, which are values, and v1's TensorArrays and Stacks, which change in place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fusel.errors import ExecutionError
from fusel.hlo.dtype import Array
from fusel.tf.host.definition import Context, HostKernel, int32, require
from fusel.tf.values import PartialDims, TensorList, Value, fits, partial_dims

_LONGEST = 2**28


def _rows(x: Array) -> tuple[Array, ...]:
    """Copies, since `x` may be the buffer of a ref variable."""
    owned = x.copy()
    return tuple(owned[number, ...] for number in range(len(x)))


def _unset(count: int) -> tuple[None, ...]:
    require(0 <= count <= _LONGEST, f"a list cannot have {count} elements")
    return (None,) * count


def _position(items: Sequence[Any], index: Array) -> int:
    number: int = index.item()
    require(0 <= number < len(items), f"the index {number} is out of range for {len(items)} elements")
    return number


def _checked(items: TensorList, item: Array) -> Array:
    if item.dtype != items.dtype or not fits(items.element_dims, item.shape):
        raise ExecutionError(
            f"{item.dtype}{list(item.shape)} does not fit a list of {items.dtype} {items.element_dims}"
        )
    return item


def _item(items: TensorList, number: int, hint: PartialDims) -> Array:
    item = items.items[number]
    return items.zeros(hint) if item is None else item


def _stacked(items: TensorList, hint: PartialDims) -> Array:
    if items.items:
        return np.stack(items.filled(hint))
    return np.empty((0, *items.zeros(hint).shape), items.dtype)


def _reserve(context: Context, shape: Array, count: Array) -> TensorList:
    return TensorList(context.dtype("element_dtype"), partial_dims(shape), _unset(count.item()))


def _empty(context: Context, shape: Array, capacity: Array) -> TensorList:
    return TensorList(context.dtype("element_dtype"), partial_dims(shape), (), capacity.item())


def _set_item(context: Context, items: TensorList, index: Array, item: Array) -> TensorList:
    held = items.items
    if context.attr("resize_if_index_out_of_bounds", False):
        held += _unset(max(index.item() + 1 - len(held), 0))
    number = _position(held, index)
    return replace(items, items=(*held[:number], _checked(items, item), *held[number + 1 :]))


def _stack(context: Context, items: TensorList, shape: Array) -> Array:
    count = context.attr("num_elements", -1)
    require(count in (-1, len(items.items)), f"the list has {len(items.items)} elements, not {count}")
    return _stacked(items, partial_dims(shape))


def _push(context: Context, items: TensorList, item: Array) -> TensorList:
    require(len(items.items) != items.capacity, f"the list is full at {items.capacity} elements")
    return replace(items, items=(*items.items, item))


def _pop(context: Context, items: TensorList, shape: Array) -> tuple[TensorList, Value]:
    require(items.items, "the list is empty")
    return replace(items, items=items.items[:-1]), _item(items, -1, partial_dims(shape))


def _gather(items: TensorList, indices: Array, hint: PartialDims) -> Array:
    chosen = tuple(_item(items, _position(items.items, index), hint) for index in indices)
    return _stacked(replace(items, items=chosen), hint)


def _scatter_into(context: Context, items: TensorList, x: Array, indices: Array) -> TensorList:
    held = [*items.items, *_unset(max(int(indices.max(initial=-1)) + 1 - len(items.items), 0))]
    for index, row in zip(indices, _rows(x), strict=True):
        held[_position(held, index)] = _checked(items, row)
    return replace(items, items=tuple(held))


def _scatter(context: Context, x: Array, indices: Array, shape: Array, count: Any = -1) -> TensorList:
    return _scatter_into(
        context, TensorList(x.dtype, partial_dims(shape), _unset(max(int(count), 0))), x, indices
    )


def _resize(context: Context, items: TensorList, count: Array) -> TensorList:
    return replace(items, items=(items.items + _unset(count.item()))[: count.item()])


def _concat(context: Context, items: TensorList, shape: Array, leading: Array) -> tuple[Array, Array]:
    pieces = items.filled(partial_dims(shape))
    return np.concatenate(pieces), np.array([len(piece) for piece in pieces], np.int64)


def _pieces(x: Array, lengths: Array) -> list[Array]:
    fits = lengths.min(initial=0) >= 0 and lengths.sum() == len(x)
    require(fits, f"cannot split {len(x)} rows into the lengths {lengths.tolist()}")
    return np.split(x.copy(), lengths.cumsum())[:-1]


def _split(context: Context, x: Array, shape: Array, lengths: Array) -> TensorList:
    return TensorList(x.dtype, partial_dims(shape), tuple(_pieces(x, lengths)))


def _element_shape(context: Context, items: TensorList) -> Array:
    return np.array(-1 if items.element_dims is None else items.element_dims, context.dtype("shape_type"))


@dataclass(frozen=True)
class _Optional:
    values: tuple[Value, ...] | None


def _optional_values(context: Context, optional: _Optional) -> tuple[Value, ...] | None:
    require(optional.values is not None, "the optional has no value")
    return optional.values


def _zeros_like(x: Value) -> Value:
    if isinstance(x, TensorList):
        return replace(x, items=tuple(map(_zeros_like, x.items)))
    if isinstance(x, _Optional):
        return _Optional(x.values and tuple(map(_zeros_like, x.values)))
    return None if x is None else np.zeros_like(x)


def _add(x: Value, y: Value) -> Value:
    if isinstance(x, TensorList):
        return replace(x, items=tuple(_add(*pair) for pair in zip(x.items, y.items, strict=True)))
    if isinstance(x, _Optional):
        return _Optional(x.values and tuple(_add(*pair) for pair in zip(x.values, y.values, strict=True)))
    return y if x is None else x if y is None else np.asarray(x + y)


def _add_all(context: Context, total: Value, *rest: Value) -> Value:
    for x in rest:
        total = _add(total, x)
    return total


@dataclass
class _TensorArray:
    """A gradient's array adds up what is written to one place; any other may be written only once."""

    dtype: np.dtype[Any]
    element_dims: PartialDims
    items: list[Array | None]
    grows: bool = False
    forward: "_TensorArray | None" = None
    gradients: dict[bytes, "_TensorArray"] = field(default_factory=dict)

    def write(self, index: Array, item: Array) -> None:
        if self.grows:
            self.items += _unset(max(index.item() + 1 - len(self.items), 0))
        number = _position(self.items, index)
        require(self.forward or self.items[number] is None, f"element {number} is written twice")
        self.items[number] = _add(
            self.items[number], _checked(TensorList(self.dtype, self.element_dims, ()), item)
        )

    def read(self, index: Array, hint: PartialDims = None) -> Array:
        number = _position(self.items, index)
        if (item := self.items[number]) is not None:
            return item
        if self.forward:
            return np.zeros_like(self.forward.read(index, hint))
        return TensorList(self.dtype, self.element_dims, tuple(self.items)).zeros(hint)


_FLOW = np.broadcast_to(np.float32(0), ())  # The value that orders the ops on a TensorArray.


def _new_array(context: Context, size: Array) -> tuple[_TensorArray, Array]:
    dims, grows = context.attr("element_shape", None), context.attr("dynamic_size", False)
    return _TensorArray(context.dtype("dtype"), dims, list(_unset(size.item())), grows), _FLOW


def _gradient_array(context: Context, array: _TensorArray, flow: Array) -> tuple[_TensorArray, Array]:
    source = context.attr("source")
    if source not in array.gradients:
        array.gradients[source] = _TensorArray(
            array.dtype, array.element_dims, [None] * len(array.items), False, array
        )
    return array.gradients[source], _FLOW


def _write_array(context: Context, array: _TensorArray, index: Array, item: Array, flow: Array) -> Array:
    array.write(index, item.copy())
    return _FLOW


def _scatter_array(context: Context, array: _TensorArray, indices: Array, x: Array, flow: Array) -> Array:
    for index, row in zip(indices, _rows(x), strict=True):
        array.write(index, row)
    return _FLOW


def _gather_array(context: Context, array: _TensorArray, indices: Array, flow: Array) -> Array:
    hint = context.attr("element_shape", None)
    return _stacked(
        TensorList(array.dtype, array.element_dims, tuple(array.read(i, hint) for i in indices)), hint
    )


def _concat_array(context: Context, array: _TensorArray, flow: Array) -> tuple[Array, Array]:
    pieces = [array.read(int32(number)) for number in range(len(array.items))]
    joined = np.concatenate(pieces or [np.empty((0, *context.attr("element_shape_except0")), array.dtype)])
    return joined, np.array(list(map(len, pieces)), np.int64)


def _split_array(context: Context, array: _TensorArray, x: Array, lengths: Array, flow: Array) -> Array:
    for number, piece in enumerate(_pieces(x, lengths)):
        array.write(int32(number), piece)
    return _FLOW


def _push_stack(context: Context, stack: list[Value], item: Value) -> Value:
    stack.append(item)
    return item


def _on_list(run: Callable[..., Any], *outputs: str) -> HostKernel:
    return HostKernel(run, "fusel runs this TensorList op only on the host", outputs)


def _on_optional(run: Callable[..., Any]) -> HostKernel:
    return HostKernel(run, "HLO has no variant type")


def _in_place(run: Callable[..., Any], *outputs: str) -> HostKernel:
    return HostKernel(run, "TensorArrays and Stacks live on the host", outputs, is_stateful=True)


KERNELS = {
    "TensorListReserve": _on_list(_reserve),
    "EmptyTensorList": _on_list(_empty),
    "TensorListFromTensor": _on_list(lambda c, x, shape: TensorList(x.dtype, x.shape[1:], _rows(x))),
    "TensorListGetItem": _on_list(
        lambda c, items, index, shape: _item(items, _position(items.items, index), partial_dims(shape))
    ),
    "TensorListSetItem": _on_list(_set_item),
    "TensorListStack": _on_list(_stack),
    "TensorListLength": _on_list(lambda c, items: int32(len(items.items))),
    "TensorListElementShape": _on_list(_element_shape),
    "TensorListPushBack": _on_list(_push),
    "TensorListPopBack": _on_list(_pop, "output_handle", "tensor"),
    "TensorListGather": _on_list(
        lambda c, items, indices, shape: _gather(items, indices, partial_dims(shape))
    ),
    **dict.fromkeys(("TensorListScatter", "TensorListScatterV2"), _on_list(_scatter)),
    "TensorListScatterIntoExistingList": _on_list(_scatter_into),
    "TensorListSplit": _on_list(_split),
    "TensorListResize": _on_list(_resize),
    "TensorListConcatV2": _on_list(_concat, "tensor", "lengths"),
    "OptionalNone": _on_optional(lambda c: _Optional(None)),
    "OptionalFromValue": _on_optional(lambda c, *values: _Optional(values)),
    "OptionalHasValue": _on_optional(lambda c, optional: np.array(optional.values is not None)),
    "OptionalGetValue": _on_optional(_optional_values),
    "TensorArrayV3": _in_place(_new_array, "handle", "flow"),
    "TensorArrayGradV3": _in_place(_gradient_array, "grad_handle", "flow_out"),
    "TensorArrayWriteV3": _in_place(_write_array),
    "TensorArrayReadV3": _in_place(lambda c, array, index, flow: array.read(index)),
    "TensorArrayScatterV3": _in_place(_scatter_array),
    "TensorArrayGatherV3": _in_place(_gather_array),
    "TensorArrayConcatV3": _in_place(_concat_array, "value", "lengths"),
    "TensorArraySplitV3": _in_place(_split_array),
    "TensorArraySizeV3": _in_place(lambda c, array, flow: int32(len(array.items))),
    "StackV2": _in_place(lambda c, capacity: []),
    "StackPushV2": _in_place(_push_stack),
    "StackPopV2": _in_place(lambda c, stack: stack.pop()),
    **dict.fromkeys(("TensorArrayCloseV3", "StackCloseV2"), _in_place(lambda c, resource: ())),
}
# What these ops, which have lowerings, do to variants: gradients need them.
VARIANT_KERNELS = {"ZerosLike": _on_optional(lambda c, x: _zeros_like(x)), "AddN": _on_optional(_add_all)}
