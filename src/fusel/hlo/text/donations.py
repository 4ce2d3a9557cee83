"""The attributes `input_output_alias` and `buffer_donor` of a module's first line.

They name an array by its path through tuples: `{ {1}: (0, {}, may-alias) }` offers parameter 0 for element 1
of the result, and `{ (0, {2}) }` offers element 2 of parameter 0 for any result.
"""

import re
from collections.abc import Iterator

from fusel.errors import ParseError
from fusel.hlo.module import Computation, Donation, Module
from fusel.hlo.shape import AnyShape, Shape

_ALIASES, _DONORS = "input_output_alias", "buffer_donor"
_ENTRY = re.compile(r"(?:\{([\d,]*+)\}:)?+\((\d++),\{([\d,]*+)\}(?:,(?:may|must)-alias)?+\),?+")


def take_donations(header: dict[str, str], entry: Computation) -> tuple[Donation, ...]:
    """Reads the two attributes, and removes them from `header`."""
    donations = []
    for key in filter(header.__contains__, (_ALIASES, _DONORS)):
        text = "".join(header.pop(key).split())
        if text != f"{{{''.join(found[0] for found in _ENTRY.finditer(text))}}}":
            raise ParseError(f"cannot read {key}={text}")
        parameters, results = ({path: n for n, path in enumerate(paths)} for paths in _names(entry))
        for found in _ENTRY.finditer(text):
            result, parameter = found[1], f"{found[2]}, {{{found[3]}}}"
            if parameter not in parameters or (result is not None and result not in results):
                raise ParseError(f"{found[0].rstrip(',')} in {key} names an array that is not there")
            donations.append(Donation(parameters[parameter], None if result is None else results[result]))
    return tuple(donations)


def donation_attributes(module: Module) -> dict[str, str]:
    parameters, results = _names(module.entry) if module.donations else ([], [])
    entries: dict[str, list[str]] = {_ALIASES: [], _DONORS: []}
    for parameter, result in module.donations:
        if result is None:
            entries[_DONORS].append(f"({parameters[parameter]})")
        else:
            entries[_ALIASES].append(f"{{{results[result]}}}: ({parameters[parameter]}, may-alias)")
    return {key: f"{{ {', '.join(listed)} }}" for key, listed in entries.items() if listed}


def _names(entry: Computation) -> tuple[list[str], list[str]]:
    """How the leaves of the parameters and of the result are written."""
    parameters = [f"{n}, {{{path}}}" for n, x in enumerate(entry.parameters) for path in _paths(x.shape)]
    return parameters, list(_paths(entry.root.shape))


def _paths(shape: AnyShape) -> Iterator[str]:
    if isinstance(shape, Shape):
        yield ""
        return
    for index, element in enumerate(shape.elements):
        yield from (f"{index},{rest}".rstrip(",") for rest in _paths(element))
