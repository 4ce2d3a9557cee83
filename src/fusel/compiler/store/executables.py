"""Saved executables: a program as HLO, each of its weights as bytes, and its code for one CPU."""

from __future__ import annotations

import io
import json
import os
from typing import TYPE_CHECKING

import numpy as np

from fusel.compiler.store.container import read_container, write_container
from fusel.compiler.store.files import checked_path
from fusel.compiler.store.image_sections import bytes_of, decode_code, encode_code
from fusel.compiler.unbound import Unbound
from fusel.errors import ArgumentError, FuselError, ParseError
from fusel.hlo.dtype import Array, DType
from fusel.native.target import Target
from fusel.release import VERSION

if TYPE_CHECKING:
    from fusel.hlo.module import Module

_TYPES = {dtype.text: dtype for dtype in DType}


def write_executable(file: io.BufferedIOBase, module: Module, code: Unbound, target: Target) -> None:
    """`module` has its weights lifted."""
    shapes = [[DType.of(value.dtype).text, value.shape] for value in module.weights]
    sections = {
        "release": VERSION.encode(),
        "hlo": str(module).encode(errors="replace"),
        "weights": json.dumps(shapes, separators=(",", ":")).encode(),
        **encode_code(code, target),
        **{f"weight{number}": bytes_of(value) for number, value in enumerate(module.weights)},
    }
    write_container(file, sections)


class SavedExecutable:
    """A file whose checksum is right. Its weights are views of the file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = checked_path(path)
        try:
            with open(self._path, "rb") as file:
                self._sections = read_container(file, is_mapped=True)
            if "hlo" not in self._sections:
                raise ParseError("this file holds no program")
            self.weights = self._read_weights()
        except OSError as error:
            raise ArgumentError(f"cannot read {self._path}: {error.strerror or error}") from None
        except FuselError as error:
            raise type(error)(f"{self._path}: error: {error}") from None

    def code(self, target: Target) -> Unbound | None:
        """None unless this compiler made it, for `target`."""
        return decode_code(self._sections, target)

    def module(self) -> Module:
        from fusel.hlo.text.parser import parse_hlo  # A cache hit should not wait for it.

        module = parse_hlo(str(self._sections["hlo"], errors="replace"), f"{self._path} (stored HLO)")
        module.weights = self.weights
        return module

    def _read_weights(self) -> tuple[Array, ...]:
        try:
            return tuple(
                np.frombuffer(self._sections[f"weight{number}"], _TYPES[dtype].numpy).reshape(dims)
                for number, (dtype, dims) in enumerate(
                    json.loads(bytes(self._sections.get("weights", b"[]")))
                )
            )
        except (KeyError, TypeError, ValueError):
            raise ParseError("the weights of this saved executable do not match their list") from None
