"""TensorLists in HLO, for lists whose length is fixed and whose elements share a shape."""

from collections.abc import Callable
from dataclasses import replace

from fusel.errors import UnsupportedError, VerifyError
from fusel.hlo import limits
from fusel.hlo.build.indexing import read_at, write_at
from fusel.hlo.build.operand import Operand
from fusel.hlo.dtype import DType
from fusel.hlo.module import Instruction
from fusel.tf.graph import Node
from fusel.tf.lowerings.site import Site
from fusel.tf.translation.scope import Scope, Stacked, Symbolic, as_array, as_scalar
from fusel.tf.values import fits, is_definite, merge_dims, partial_dims


def _reserve(scope: Scope, node: Node, shape: Symbolic, length: Symbolic) -> Symbolic:
    dtype, count = node.attrs.get("element_dtype"), scope.required_value(as_scalar(length, DType.S32)).item()
    if not isinstance(dtype, DType) or count < 0:
        raise VerifyError(f"there is no list of {count} elements of type {dtype}")
    return Stacked(dtype, count, partial_dims(scope.required_value(shape)))


def _from_tensor(scope: Scope, node: Node, tensor: Symbolic, shape: Symbolic) -> Symbolic:
    buffer = as_array(tensor)
    if not buffer.array.rank:
        raise VerifyError("a scalar cannot be split into a list")
    return Stacked(buffer.array.dtype, buffer.array.dims[0], buffer.array.dims[1:], buffer)


def _get_item(scope: Scope, node: Node, items: Symbolic, index: Symbolic, shape: Symbolic) -> Symbolic:
    buffer = _buffer(scope, _as_list(items), shape)
    return read_at(scope, buffer, _position(scope, node, buffer, index))


def _set_item(scope: Scope, node: Node, items: Symbolic, index: Symbolic, item: Symbolic) -> Symbolic:
    items, item = _as_list(items), as_array(item)
    dims = item.array.dims
    if item.array.dtype is not items.dtype or not fits(items.element_dims, dims):
        raise VerifyError(
            f"{item.shape} does not fit a list of {items.dtype} with shape {items.element_dims}"
        )
    buffer = scope.allocated(items, dims).buffer
    if buffer is None or buffer.array.dims[1:] != dims:
        raise UnsupportedError("the elements of the list differ in shape")
    return replace(items, buffer=write_at(scope, buffer, _position(scope, node, buffer, index), item))


def _stack(scope: Scope, node: Node, items: Symbolic, shape: Symbolic) -> Symbolic:
    items = _as_list(items)
    if node.attrs.get("num_elements", -1) not in (-1, items.length):
        raise VerifyError(f"the list has {items.length} elements, not {node.attrs['num_elements']}")
    return _buffer(scope, items, shape)


def _length(scope: Scope, node: Node, items: Symbolic) -> Symbolic:
    return scope.literal(_as_list(items).length, DType.S32)


def _as_list(x: Symbolic) -> Stacked:
    if not isinstance(x, Stacked):
        raise VerifyError("its first input is not a TensorList")
    return x


def _buffer(scope: Scope, items: Stacked, shape: Symbolic) -> Instruction:
    if items.buffer is None:
        dims = merge_dims(items.element_dims, partial_dims(scope.required_value(shape)))
        if dims is not None and is_definite(dims):
            limits.check_dims((items.length, *dims))
            items = scope.allocated(items, dims)
    if items.buffer is None:
        raise UnsupportedError("the list is read before the shape of its elements is known")
    return items.buffer


def _position(scope: Scope, node: Node, buffer: Instruction, index: Symbolic) -> Instruction:
    if not buffer.array.dims[0]:
        raise UnsupportedError("an empty list is indexed")
    site = Site(scope, node.attrs)
    position = site.in_range(Operand(site, as_scalar(index, DType.S32)), buffer.array.dims[0])
    scope.record(node, site.checks)
    return position.instruction


LIST_RULES: dict[str, tuple[int, Callable[..., Symbolic]]] = {  # With the number of inputs.
    "TensorListReserve": (2, _reserve),
    "TensorListFromTensor": (2, _from_tensor),
    "TensorListGetItem": (3, _get_item),
    "TensorListSetItem": (3, _set_item),
    "TensorListStack": (2, _stack),
    "TensorListLength": (1, _length),
}
