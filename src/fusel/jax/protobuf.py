"""The few protocol buffers that JAX is sent, and as much of their wire format as those need."""

from fusel.hlo.tiling import Tiling

_REPLICATED, _TILED, _UNREDUCED = 0, 3, 6  # Kinds of sharding.


def message(*fields: tuple[int, int | bytes]) -> bytes:
    """Each field is its number and its value."""
    return b"".join(
        _varint(number << 3) + _varint(value)
        if isinstance(value, int)
        else _varint(number << 3 | 2) + _varint(len(value)) + value
        for number, value in fields
    )


def op_sharding(tiling: Tiling) -> bytes:
    if tiling.is_replicated:
        return b""
    if tiling.terms == tiling.devices.size:
        return message((1, _UNREDUCED))
    others = {
        kind: n for kind, n in ((_UNREDUCED, tiling.terms), (_REPLICATED, tiling.devices.shape[-1])) if n > 1
    }
    last = [(8, kind) for kind in others] if tiling.terms > 1 else [(6, len(others))]
    dims = [(3, count) for count in (*tiling.counts, *others.values())]
    return message((1, _TILED), *dims, *((4, int(number)) for number in tiling.devices.flat), *last)


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(1, value.bit_length()), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
