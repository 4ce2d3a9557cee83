"""Lets a run go on past an op that fusel cannot run, for as long as nothing needs what that op gives.

Such a node gives a `Missing` for each output, and so does whatever takes one. It is an error only where it
is fetched, or meets an op with an effect. While a session starts, that op spoils the variables and tables
that it was given instead, and the error waits for a run that uses one of those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusel.errors import UnsupportedError
from fusel.tf.execution.dataflow import Kernel
from fusel.tf.values import Resource, Value


@dataclass(frozen=True)
class Missing(Sequence[Value]):
    """Also the outputs of a node, however many are asked for."""

    reason: str

    def __getitem__(self, port: Any) -> Any:
        return self

    def __len__(self) -> int:
        return 2**31

    def read(self) -> "Missing":
        """In the place of a ref variable."""
        return self


def tolerating(kernel: Kernel, has_effect: bool, is_starting: bool) -> Kernel:
    def run(*inputs: Value) -> Sequence[Value]:
        missing = next((x for x in inputs if type(x) is Missing), None)
        if missing is None:
            try:
                return kernel(*inputs)
            except UnsupportedError as error:
                missing = Missing(str(error))
        if has_effect and not is_starting:
            raise UnsupportedError(missing.reason)
        for x in inputs if has_effect else ():
            if isinstance(x, Resource):
                x.spoil(missing.reason)
        return missing

    return run
