"""All cases that have a result."""

from support.tensorflow_ops import arithmetic, arrays, compiler, networks, state

CASES = [*arithmetic.CASES, *arrays.CASES, *networks.CASES, *state.CASES, *compiler.CASES]
