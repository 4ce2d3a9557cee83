"""Handlers of XLA's FFI that need no C compiler."""

import ctypes

import jax
from jaxlib.cpu import _lapack

from fusel.jax.words import int64s, words_at

_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
# Words of the table of functions, and of a call frame, as `xla/ffi/api/c_api.h` has them.
_ERROR_CREATE, _STATE_SET, _STATE_GET, _ALLOCATE, _FREE, _FUTURE_CREATE, _SET_AVAILABLE = (
    6,
    13,
    14,
    15,
    16,
    19,
    20,
)
_OPERANDS, _RESULTS, _ATTRIBUTES, _FUTURE = 9, 14, 20, 21
_OUT_OF_RANGE = 11


def jaxlib_handler(name):
    _lapack.initialize()
    return _lapack.registrations()[name]


def _follow(address, *words):
    for word in words:
        address = words_at(address)[word]
    return address


class Counter:
    """Its state starts at the attribute `start`. Each call adds its operand, and returns the total."""

    _all = []  # noqa: RUF012  # Registered functions must outlive the test.

    def __init__(self):
        self.deleted = 0
        self._total, self._type = int64s([0]), int64s([0])
        self._functions = [_FUNCTION(self._handle), _FUNCTION(self._delete)]
        self._type_info = int64s([24, 0, ctypes.cast(self._functions[1], ctypes.c_void_p).value])

    @classmethod
    def registered(cls, name):
        cls._all.append(counter := cls())
        parts = {"type_id": counter._type, "type_info": counter._type_info}
        jax.ffi.register_ffi_type(name, {key: jax.ffi.pycapsule(part) for key, part in parts.items()})
        handler = jax.ffi.pycapsule(counter._functions[0])
        jax.ffi.register_ffi_target(name, {"instantiate": handler, "execute": handler})
        return counter

    def _delete(self, state):
        self.deleted += state == ctypes.addressof(self._total)

    def _handle(self, frame):
        def ask(function, *fields):
            arguments = int64s([8 * (2 + len(fields)), 0, *fields])
            return _FUNCTION(_follow(frame, 2, function))(arguments) or arguments[len(fields) + 1]

        if extension := _follow(frame, 1):  # XLA asks which version this is for.
            words_at(_follow(extension, 3))[3] = 1 << 32
            return None
        context, stage, kind = _follow(frame, 3), _follow(frame, 4), ctypes.addressof(self._type)
        if stage == 0:
            self._total[0] = _follow(frame, _ATTRIBUTES, 1, 1, 0)
            ask(_STATE_SET, context, 0, kind, ctypes.addressof(self._total))
            return None
        step = ctypes.c_int32.from_address(_follow(frame, _OPERANDS, 0, 3)).value
        if step < 0:
            name = ctypes.string_at(*words_at(_follow(frame, _ATTRIBUTES, 0))[:2])
            message = ctypes.create_string_buffer(name + b" only")
            return ask(_ERROR_CREATE, ctypes.addressof(message), _OUT_OF_RANGE)
        state, scratch = words_at(ask(_STATE_GET, context, 0, kind, 0)), ask(_ALLOCATE, context, 8, 256, 0)
        state[0] = words_at(scratch)[0] = state[0] + step + scratch % 256
        ctypes.memmove(_follow(frame, _RESULTS, 0, 3), scratch, 4)
        ask(_FREE, context, 8, scratch)
        words_at(frame)[_FUTURE] = future = ask(_FUTURE_CREATE, 0)
        ask(_SET_AVAILABLE, future)
        return None
