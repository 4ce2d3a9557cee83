"""What the table knows about a host kernel, and how one is bound to a node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusel.errors import ExecutionError, FuselError
from fusel.hlo.dtype import Array
from fusel.tf.dtypes import numpy_type
from fusel.tf.graph import Node
from fusel.tf.values import State, Value

DATA_DEPENDENT = "the size of its result depends on the data"
_REQUIRED = object()


@dataclass(frozen=True, slots=True)
class Context:
    node: Node
    state: State

    def attr(self, name: str, default: Any = _REQUIRED) -> Any:
        value = self.node.attrs.get(name, default)
        if value is _REQUIRED:
            raise ExecutionError(f"the attribute '{name}' is missing")
        return value

    def dtype(self, name: str, default: Any = _REQUIRED) -> np.dtype[Any]:
        return numpy_type(self.attr(name, default))

    def resource(self, kind: str, make: Callable[[str], Any]) -> Any:
        """The session's one object for this node's container and shared name, which `make` is given."""
        name = self.attr("shared_name", b"").decode(errors="replace") or self.node.name
        key, resources = (kind, self.attr("container", b""), name), self.state.resources
        return resources[key] if key in resources else resources.setdefault(key, make(name))


@dataclass(frozen=True)
class HostKernel:
    run: Callable[..., Any]  # run(context, *inputs) gives the one output, or a tuple of them.
    reason: str  # Why the op is not compiled.
    # Their names, if a function tells them apart by name. `name*attribute` is a list of that length.
    outputs: tuple[str, ...] = ()
    is_stateful: bool = False
    refs: tuple[int, ...] = ()  # The inputs that are taken as ref variables.

    def bind(self, node: Node, state: State) -> Callable[..., Sequence[Value]]:
        context, run = Context(node, state), self.run

        def kernel(*inputs: Value) -> Sequence[Value]:
            try:
                results = run(context, *inputs)
            except FuselError as error:
                raise type(error)(f"{node}: {error}") from None
            # A graph is not type-checked beforehand, so this is how its ill-typed nodes show.
            except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
                raise ExecutionError(
                    f"{node}: its inputs or attributes do not fit the op ({error})"
                ) from None
            return results if type(results) is tuple else (results,)

        return kernel


def require(condition: object, message: str) -> None:
    if not condition:
        raise ExecutionError(message)


def int32(number: int) -> Value:
    return np.array(number, np.int32)


def texts(x: Array) -> list[bytes]:
    require(x.dtype == object, f"it takes strings, not {x.dtype}")
    return x.reshape(-1).tolist()


def objects(items: Sequence[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def each(function: Callable[..., Any], *arrays: Array, dtype: Any = object) -> Array:
    """Apply a function to the elements, as Python values, of arrays that broadcast."""
    spread = np.broadcast_arrays(*arrays) if len(arrays) > 1 else arrays
    results = map(function, *(x.reshape(-1).tolist() for x in spread))
    return np.fromiter(results, dtype, spread[0].size).reshape(spread[0].shape)


def on_strings(run: Callable[..., Any], *outputs: str) -> HostKernel:
    return HostKernel(run, "HLO has no string type", outputs)
