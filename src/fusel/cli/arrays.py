"""Arguments and results as `.npy` and `.npz` files. Nothing is ever unpickled.

NumPy's format has no name for bfloat16 and the other types of ml_dtypes. We write them as a record with one
field of raw bytes, named after the type. We read that form, and the bare bytes that `np.save` writes.
"""

import io
import re
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusel.compiler.store.files import writing
from fusel.errors import ArgumentError
from fusel.hlo.arguments import nest
from fusel.hlo.dtype import Array, DType
from fusel.hlo.module import Instruction
from fusel.hlo.ops.definition import Value
from fusel.hlo.shape import Shape
from fusel.runtime.resources import require_memory

Named = tuple[str, Array]  # The name is the key in a .npz file, and empty for a .npy file.

_TOKEN = np.zeros((), DType.TOKEN.numpy)
_RECORDS: dict[DType, np.dtype[Any]] = {
    dtype: np.dtype([(dtype.numpy.name, f"V{dtype.byte_size}")])
    for dtype in DType
    if dtype.is_narrow and dtype is not DType.F16
}


def read_inputs(paths: Sequence[str]) -> list[Named]:
    """The arrays in the files, in order. A saved token holds nothing and is left out."""
    return [(name, array) for path in paths for name, array in _read_file(path) if array.dtype.itemsize]


def _read_file(path: str) -> list[Named]:
    try:
        with open(path, "rb") as opened:
            file = opened if opened.seekable() else io.BytesIO(opened.read())
            is_one_array = file.read(6) == np.lib.format.MAGIC_PREFIX
            file.seek(0)
            if is_one_array:
                return [("", np.lib.format.read_array(file, allow_pickle=False))]
            with zipfile.ZipFile(file) as archive:
                named = [
                    (
                        name.removesuffix(".npy"),
                        np.lib.format.read_array(archive.open(name), allow_pickle=False),
                    )
                    for name in archive.namelist()
                ]
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # On a damaged file, NumPy, zipfile and zlib raise errors of many kinds.
        raise ArgumentError(f"cannot read {path} as a .npy or .npz file: {error}") from None
    return in_numbered_order(named)


def in_numbered_order(named: list[Named]) -> list[Named]:
    """Keys that count, as arr_0 and input0 do, are taken in the order of their numbers."""
    if _are_numbered(named):
        named.sort(key=lambda item: (len(item[0]), item[0]))
    return named


def _are_numbered(named: list[Named]) -> bool:
    return len({re.sub(r"[0-9]+$", "#", name) for name, _ in named}) == 1


def bind_inputs(parameters: Sequence[Instruction], inputs: list[Named]) -> list[Value]:
    """One value for each parameter: by name if the keys are the parameters' names, and otherwise in order."""
    inputs = _in_parameter_order(parameters, inputs)
    leaves = [leaf for parameter in parameters for leaf in parameter.shape.leaves]
    wanted = [leaf for leaf in leaves if leaf.dtype is not DType.TOKEN]
    if len(inputs) != len(wanted):
        raise ArgumentError(
            f"the program takes {len(wanted)} arrays, ({', '.join(map(str, wanted))}), "
            f"but --input gives {len(inputs)}"
        )
    given = (array for _, array in inputs)
    arrays = (
        _TOKEN if leaf.dtype is DType.TOKEN else _restore_type(next(given), leaf.dtype) for leaf in leaves
    )
    return [nest(parameter.shape, arrays) for parameter in parameters]


def _in_parameter_order(parameters: Sequence[Instruction], inputs: list[Named]) -> list[Named]:
    by_key, keys = dict(inputs), [key for key, _ in inputs]
    short_names = [re.sub(r"\.[0-9]+$", "", p.name) for p in parameters]
    for names in ([p.name for p in parameters], short_names):
        if sorted(names) == sorted(keys) and len(by_key) == len(inputs):
            return [(name, by_key[name]) for name in names]
    if len(keys) == len(parameters) and not _are_numbered(inputs):
        for key, name in zip(keys, short_names, strict=True):
            if key != name and key in short_names:
                raise ArgumentError(
                    f"--input has the key '{key}' in the place of the parameter '{name}'; "
                    f"save the arrays in order, or under the keys {', '.join(short_names)}"
                )
    return inputs


def _restore_type(array: Array, wanted: DType) -> Array:
    if wanted in _RECORDS and array.dtype == np.dtype(f"V{wanted.byte_size}"):
        return array.view(wanted.numpy)
    return next((array.view(dtype.numpy) for dtype in _RECORDS if array.dtype == _RECORDS[dtype]), array)


def random_arguments(parameters: Sequence[Instruction]) -> list[Value]:
    require_memory(sum(p.shape.byte_size for p in parameters))
    generator = np.random.default_rng(0)
    return [nest(p.shape, [random_array(generator, leaf) for leaf in p.shape.leaves]) for p in parameters]


def random_array(generator: np.random.Generator, shape: Shape) -> Array:
    """Floats are normal. Integers are small and not negative, since many are indices or trip counts."""
    dtype = shape.dtype
    if dtype is DType.TOKEN:
        return _TOKEN
    values: Array
    if dtype.is_complex:
        values = generator.standard_normal((*shape.dims, 2)).view(np.complex128)[..., 0]
    elif dtype.is_float:
        values = generator.standard_normal(shape.dims, np.float64 if dtype is DType.F64 else np.float32)
    else:
        values = generator.integers(0, min(8, 2 ** (dtype.bits - dtype.is_signed)), shape.dims, np.uint8)
    return values.astype(dtype.numpy, copy=False)


def write_outputs(path: str, outputs: dict[str, Array]) -> None:
    stored = {
        name: array
        if array.dtype.kind == "S"
        else array.view(_RECORDS.get(DType.of(array.dtype), array.dtype))
        for name, array in outputs.items()
    }
    with writing(path) as file:
        _write_archive(file, stored)


def _write_archive(file: io.BufferedIOBase, arrays: dict[str, Array]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def describe(array: Array, with_values: bool) -> str:
    """The type of a result, and its values, shortened if they are many."""
    is_text = array.dtype.kind == "S"
    shape = f"string{list(array.shape)}" if is_text else Shape(DType.of(array.dtype), array.shape)
    if not with_values or array.nbytes == 0:
        return str(shape)
    values = np.array2string(array, threshold=100, max_line_width=100)
    separator = "\n" if "\n" in values else " "
    return f"{shape} ={separator}{values}"
