"""Compiles what JAX sends, with its weights declared: large constants, and closed-over arrays."""

from collections.abc import Sequence

from fusel.compiler.driver import Program, compile_module, compile_text
from fusel.hlo.module import Module
from fusel.jax.constants import received
from fusel.jax.private import SentProgram
from fusel.runtime.imports import Callback


def compile_sent(source: SentProgram, callbacks: Sequence[Callback]) -> Program:
    detached = received(source.text)

    def parse() -> Module:
        from fusel.stablehlo.reader import parse_stablehlo  # Not needed while the cache has every program.

        module = parse_stablehlo(source.text, f"<{source.name}>", detached)
        module.fixed_parameters = frozenset(source.closed_over)
        return module

    if detached:  # Then the text does not tell programs apart.
        return compile_module(parse(), callbacks=callbacks)
    return compile_text(source.text, parse, callbacks=callbacks, fixed_parameters=source.closed_over)
