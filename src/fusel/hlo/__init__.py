"""HLO, the one program representation: its types, graph, operations, text and interpreter."""

import copyreg

from fusel.hlo.module import Module


def _as_text(module: Module) -> tuple[object, ...]:
    """For `copy` and `pickle`, which would otherwise duplicate the opcodes and recurse along chains."""
    from fusel.hlo.text.parser import parse_hlo

    return parse_hlo, (str(module),)


copyreg.pickle(Module, _as_text)  # type: ignore[arg-type]
