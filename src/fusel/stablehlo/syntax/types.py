"""MLIR's types as HLO shapes. Dynamic shapes and quantised types are refused here, by name."""

from fusel.errors import UnsupportedError
from fusel.hlo import limits
from fusel.hlo.dtype import DType
from fusel.hlo.shape import TOKEN, AnyShape, Shape, TupleShape
from fusel.stablehlo.syntax.element_types import ELEMENT_TYPES
from fusel.stablehlo.syntax.scanner import Scanner, token
from fusel.stablehlo.syntax.tree import Signature

_ELEMENT = token(r"(complex<\w++>|\w++)")
_DIMS = token(r"((?:\d{1,19}\s*+x\s*+)*+)")
_OPEN_DIMS = token(r"((?:(?:\d{1,19}|\?)\s*+x\s*+)*+)")
_NAMED = token(r"!([\w.$]++)")
_TENSOR = r"tensor<\w++(?:<\w++>)?>"
_PLAIN_TYPE = token(f"({_TENSOR})")
_TENSORS = rf"\((?:{_TENSOR}(?:, )?)*+\)"
_PLAIN_SIGNATURE = token(rf"({_TENSORS} -> (?:{_TENSOR}|{_TENSORS}))")


class TypeParser(Scanner):
    """A program repeats a few types, so each spelling is parsed once."""

    has_unknown_sizes = False  # Whether a size may be `?`, which is read as -1.

    def __init__(self, text: str, path: str) -> None:
        super().__init__(text, path)
        self.named_types: dict[str, Shape] = {"stablehlo.token": TOKEN}
        self._types: dict[str, AnyShape] = {}
        self._signatures: dict[str, Signature] = {}

    def type(self) -> AnyShape:
        plain = _PLAIN_TYPE.match(self.text, self.position)
        if not plain:
            return self._type()
        shape = self._types.get(plain[1])
        if shape is None:
            shape = self._types[plain[1]] = self._type()
        self.position = plain.end()
        return shape

    def signature(self) -> Signature:
        """`(inputs) -> output` or `(inputs) -> (outputs)`."""
        plain = _PLAIN_SIGNATURE.match(self.text, self.position)
        if plain and (signature := self._signatures.get(plain[1])):
            self.position = plain.end()
            return signature
        inputs = self.enclosed("(", self.type, ")")
        self.expect("->")
        signature = Signature(tuple(inputs), self.result_types())
        if plain:
            self._signatures[plain[1]] = signature
        return signature

    def result_types(self) -> tuple[AnyShape, ...]:
        return tuple(self.enclosed("(", self.type, ")")) if self.at("(") else (self.type(),)

    def element_type(self) -> DType:
        start = self.position
        if self.at(("?", "*")):
            advice = "; give jax.export's serialised artifact and the shapes of the arguments instead"
            raise self.error(f"dynamic shapes are not supported{advice}", kind=UnsupportedError)
        if self.at("!quant"):
            raise self.error("quantised types are not supported", kind=UnsupportedError)
        name = self.require(_ELEMENT, "an element type")[1]
        if name not in ELEMENT_TYPES:
            raise self.error(f"unknown element type '{name}'", start)
        return ELEMENT_TYPES[name]

    def _type(self) -> AnyShape:
        start = self.position
        if self.accept("tensor"):
            return self._tensor(start)
        if self.accept("tuple"):
            return TupleShape(tuple(self.enclosed("<", self.type, ">")))
        name = self.require(_NAMED, "a tensor, tuple or token type")[1]
        if name not in self.named_types:
            raise self.error(f"the type '!{name}' is not supported", start, UnsupportedError)
        return self.named_types[name]

    def _tensor(self, start: int) -> Shape:
        self.expect("<")
        sizes = self.require(_OPEN_DIMS if self.has_unknown_sizes else _DIMS, "dimensions")[1]
        dims = tuple(map(int, sizes.replace("?", "-1").split("x")[:-1]))
        with self.blaming(start):
            limits.check_dims(dims)
        shape = Shape(self.element_type(), dims)
        if self.accept(","):
            message = "tensor encodings (bounds of dynamic shapes, sparsity) are not supported"
            raise self.error(message, kind=UnsupportedError)
        self.expect(">")
        return shape
