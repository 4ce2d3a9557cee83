"""Reads a TensorFlow checkpoint: an index, which is an uncompressed LevelDB table, and shards of raw bytes.

Every block of the index and every tensor is checked against its checksum.
"""

import math
import os
from collections.abc import Iterator, Mapping

import numpy as np

from fusel.errors import FuselError, ParseError, UnsupportedError
from fusel.hlo.dtype import Array, DType
from fusel.tf.dtypes import HostType, tensor_type
from fusel.tf.formats.attributes import array_from_bytes, static_dims
from fusel.tf.formats.schema import Message, library, new_message

_FOOTER_BYTES = 48
_MAGIC = 0xDB4775248B80FB57.to_bytes(8, "little")
_SLICE_PREFIX = b"\0"
Place = tuple[slice, ...]


class _Cursor:
    def __init__(self, content: bytes, position: int = 0) -> None:
        self.content = content
        self.position = position

    def take(self, byte_count: int) -> bytes:
        start, self.position = self.position, self.position + byte_count
        if self.position > len(self.content):
            raise ParseError("it ends too soon")
        return self.content[start : self.position]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            [byte] = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ParseError("a number in it is too long")


def read_checkpoint(prefix: str) -> dict[str, Array]:
    """The numeric and string tensors under their keys."""
    from google.protobuf.message import DecodeError

    path = f"{prefix}.index"
    try:
        with open(path, "rb") as file:
            records = dict(_table(file.read()))
        header = new_message("BundleHeader").FromString(records.pop(b"", b""))
        if header.endianness:
            raise UnsupportedError(f"{path} is big-endian; save the model on a little-endian machine")
        entries = {key: new_message("BundleEntry").FromString(record) for key, record in records.items()}
        tensors = {}
        for key, entry in entries.items():
            if not key.startswith(_SLICE_PREFIX):
                name, pieces = key.decode(errors="replace"), []
                for place, stored in _pieces(key, entry, entries):
                    path = f"{prefix}.data-{stored.shard_id:05}-of-{header.num_shards:05}"
                    if (piece := _read_tensor(path, name, stored)) is not None:
                        pieces.append((place, piece))
                if pieces:
                    tensors[name] = _assembled(name, static_dims(entry.shape), pieces)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise FuselError(f"cannot read {path}: {reason}; copy the checkpoint with all its files") from None
    except (ParseError, DecodeError) as error:
        raise ParseError(f"{path} is damaged: {error}; copy or save the model again") from None
    return tensors


def _pieces(key: bytes, entry: Message, entries: Mapping[bytes, Message]) -> Iterator[tuple[Place, Message]]:
    """A large or partitioned tensor is stored in slices, each under a key that spells its place."""
    if not entry.slices:
        yield (), entry
    for piece in entry.slices:
        extents = [(x.start, x.length if x.HasField("length") else -1) for x in piece.extent]
        numbers = b"".join(_ordered(number) for extent in extents for number in extent)
        stored = entries.get(b"%s%s\0\1\1%c%s" % (_SLICE_PREFIX, key, len(extents), numbers))
        if stored is None:
            raise ParseError(f"a slice of '{key.decode(errors='replace')}' is missing")
        yield tuple(slice(start, None if length < 0 else start + length) for start, length in extents), stored


def _ordered(number: int) -> bytes:
    """In the code whose bytes sort as the numbers do: it starts with a one bit for each of its bytes."""
    length = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * length) ^ (1 << length) - 1 << 7 * length).to_bytes(length, "big")


def _assembled(name: str, dims: tuple[int, ...], pieces: list[tuple[Place, Array]]) -> Array:
    if pieces[0][0] == ():
        return pieces[0][1]
    if sum(piece.size for _, piece in pieces) != math.prod(dims):
        raise ParseError(f"the slices of '{name}' do not make up the whole")
    whole = np.zeros(dims, pieces[0][1].dtype)
    for place, piece in pieces:
        if len(place) != len(dims) or whole[place].shape != piece.shape:
            raise ParseError(f"a slice of '{name}' does not fit its place")
        whole[place] = piece
    whole.flags.writeable = False
    return whole


def _read_tensor(path: str, name: str, entry: Message) -> Array | None:
    dtype = tensor_type(entry.dtype)
    if not isinstance(dtype, DType) and dtype is not HostType.STRING:
        return None
    with open(path, "rb") as file:
        if not 0 <= entry.offset <= entry.offset + entry.size <= os.fstat(file.fileno()).st_size:
            raise ParseError(f"it is truncated, and ends before '{name}'")
        file.seek(entry.offset)
        content = file.read(entry.size)
    dims = static_dims(entry.shape)
    if isinstance(dtype, DType):
        _check(content, entry.crc32c, f"'{name}'")
        return array_from_bytes(content, dtype, dims)
    # Strings are stored as their lengths, a checksum of those, and the text. Lengths are summed as 32 bits.
    cursor = _Cursor(content)
    lengths = [cursor.varint() for _ in range(math.prod(dims))]
    summed = b"".join(n.to_bytes(4 if n < 2**32 else 10, "little") for n in lengths)
    _check(summed + content[cursor.position :], entry.crc32c, f"'{name}'")
    cursor.take(4)
    strings = np.array([cursor.take(length) for length in lengths], object).reshape(dims)
    strings.flags.writeable = False
    return strings


def _table(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    if len(content) < _FOOTER_BYTES or not content.endswith(_MAGIC):
        raise ParseError("it is truncated, or is no checkpoint index")
    footer = _Cursor(content[-_FOOTER_BYTES:])
    footer.varint(), footer.varint()  # The place of a block that checkpoints leave empty.
    for _, handle in _block(content, footer):
        yield from _block(content, _Cursor(handle))


def _block(content: bytes, handle: _Cursor) -> Iterator[tuple[bytes, bytes]]:
    stored = _Cursor(content, handle.varint())
    block = stored.take(handle.varint() + 1)
    _check(block, int.from_bytes(stored.take(4), "little"), "a block")
    if block[-1]:
        raise ParseError("a block is compressed")
    restart_count = int.from_bytes(block[-5:-1], "little")
    cursor, key = _Cursor(block[: -5 - 4 * restart_count]), b""
    while cursor.position < len(cursor.content):
        shared, added, value_size = cursor.varint(), cursor.varint(), cursor.varint()
        key = key[:shared] + cursor.take(added)
        yield key, cursor.take(value_size)


def _check(content: bytes, masked: int, what: str) -> None:
    crc = library("google_crc32c").value(content)
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != masked:
        raise ParseError(f"the checksum of {what} does not match")
