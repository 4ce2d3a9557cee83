"""The door through which Python values enter a program, interpreted or compiled, and results leave it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fusel.errors import ArgumentError, UnsupportedError
from fusel.hlo.dtype import Array, DType, integer_limits
from fusel.hlo.ops.definition import Value, flatten
from fusel.hlo.ops.numerics import convert
from fusel.hlo.shape import AnyShape, Shape
from fusel.native.float_mode import standard_mode

__all__ = ["check_arguments", "flatten", "nest"]


def check_arguments(parameter_shapes: Sequence[AnyShape], arguments: Sequence[object]) -> list[Array]:
    """The leaves of `arguments`, depth first, as aligned row-major arrays in native byte order.

    An array that is already so is not copied. No element type is converted, but a Python scalar takes
    the parameter's type if it is of a kind that the type holds. A token may be given as None.
    """
    if len(arguments) != len(parameter_shapes):
        raise ArgumentError(f"expected {_count(len(parameter_shapes), 'argument')}, got {len(arguments)}")
    return [
        leaf
        for position, (shape, argument) in enumerate(zip(parameter_shapes, arguments, strict=True))
        for leaf in _leaves(shape, argument, f"argument {position}")
    ]


def nest(shape: AnyShape, leaves: Iterable[Array]) -> Value:
    """Group `leaves` into tuples as `shape` does. From an iterator, only as many as needed are taken."""
    remaining = iter(leaves)
    if isinstance(shape, Shape):
        return next(remaining)
    return tuple(nest(element, remaining) for element in shape.elements)


def _leaves(shape: AnyShape, argument: object, where: str) -> list[Array]:
    if hasattr(argument, "__array__"):
        argument = _read(argument, where)
    if isinstance(shape, Shape):
        array = _as_array(shape, argument)
        if array is not None and array.shape == shape.dims and _holds(array.dtype, shape.dtype):
            return [np.require(array, shape.dtype.numpy, ("C", "A", "E"))]
    elif isinstance(argument, tuple | list) and len(argument) == len(shape.elements):
        return [
            leaf
            for index, (element, value) in enumerate(zip(shape.elements, argument, strict=True))
            for leaf in _leaves(element, value, f"{where}[{index}]")
        ]
    raise ArgumentError(f"{where}: expected {shape}, got {_describe(argument)}")


def _read(argument: object, where: str) -> Array:
    # Testing for a subclass first spares everyone else the import of `np.ma`.
    if type(argument) is not np.ndarray and isinstance(argument, np.ndarray) and np.ma.is_masked(argument):
        raise ArgumentError(f"{where}: the array has masked elements; give them values with its filled()")
    try:
        return np.asarray(argument)
    except (TypeError, ValueError, RuntimeError) as error:  # A tracer, a key or a donated array, say.
        cause = str(error).strip().partition("\n")[0]
        raise ArgumentError(f"{where}: cannot read this {type(argument).__name__}: {cause}") from None


def _holds(numpy: np.dtype[Any], dtype: DType) -> bool:
    return (numpy if numpy.isnative else numpy.newbyteorder()) == dtype.numpy


def _as_array(shape: Shape, argument: object) -> Array | None:
    dtype = shape.dtype
    if isinstance(argument, np.ndarray):
        return argument
    if argument is None:
        return np.zeros((), DType.TOKEN.numpy)
    if isinstance(argument, bool):
        return np.array(argument)
    if isinstance(argument, int) and dtype.is_integer:
        low, high = integer_limits(dtype)
        return np.array(argument, dtype.numpy) if low <= argument <= high else None
    if isinstance(argument, int) and argument.bit_length() < 1024:
        argument = float(argument)
    if (isinstance(argument, float) and dtype.is_float) or (
        isinstance(argument, float | complex) and dtype.is_complex
    ):
        with standard_mode(), np.errstate(all="ignore"):
            return convert(argument, dtype)
    return None


def _describe(argument: object) -> str:
    if isinstance(argument, tuple | list):
        return f"a {type(argument).__name__} of {_count(len(argument), 'element')}"
    if isinstance(argument, int) and argument.bit_length() > 128:
        return f"a Python int of {argument.bit_length()} bits"
    if type(argument) in (bool, int, float, complex):
        return f"the Python {type(argument).__name__} {argument}"
    if not isinstance(argument, np.ndarray):
        return f"an object of type {type(argument).__name__}"
    try:
        return str(Shape(DType.of(argument.dtype), argument.shape))
    except UnsupportedError:
        return f"an array of NumPy's {argument.dtype}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
