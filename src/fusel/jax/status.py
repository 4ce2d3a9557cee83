"""XLA's status codes, in which errors cross PJRT and the FFI."""

import traceback
from enum import IntEnum

from fusel.errors import (
    ArgumentError,
    FuselError,
    LimitError,
    OutOfMemoryError,
    ParseError,
    UnsupportedError,
    VerifyError,
)


class Code(IntEnum):
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13


class StatusError(FuselError):
    """A failure whose code is somebody else's choice."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


_CODES: dict[type[BaseException], Code] = {
    **dict.fromkeys((ArgumentError, ParseError, VerifyError), Code.INVALID_ARGUMENT),
    **dict.fromkeys((LimitError, OutOfMemoryError, MemoryError), Code.RESOURCE_EXHAUSTED),
    UnsupportedError: Code.UNIMPLEMENTED,
}


def explain(error: BaseException) -> bytes:
    """The code as one byte, and then the message.

    Our own errors need no traceback. A callback's does, and Equinox looks in it for the error's type.
    """
    cause = error.__cause__ or error if isinstance(error, FuselError) else error  # As a device wraps it.
    code = cause.code if isinstance(cause, StatusError) else _CODES.get(type(cause), Code.INTERNAL)
    lines = [str(error) if isinstance(error, StatusError) else f"fusel: {error}"] * isinstance(
        error, FuselError
    )
    if not isinstance(cause, FuselError):
        lines.append("".join(traceback.format_exception(cause)).rstrip())
    return bytes([code]) + "\n".join(lines).encode(errors="replace")
