"""As much of the wire format of protocol buffers as PJRT's few messages need: numbers and nested bytes."""


def message(*fields: tuple[int, int | bytes]) -> bytes:
    """Each field is its number and its value."""
    return b"".join(
        _varint(number << 3) + _varint(value)
        if isinstance(value, int)
        else _varint(number << 3 | 2) + _varint(len(value)) + value
        for number, value in fields
    )


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(1, value.bit_length()), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
