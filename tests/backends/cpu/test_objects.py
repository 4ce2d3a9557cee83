"""How a program's functions reach LLVM: apart, by heat, on several threads, and only once."""

from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compiled import Compiled, walk, whole

import fusel
from fusel.backends.cpu import link, objects
from fusel.compiler.store import image_sections, kept_objects
from fusel.runtime.thunks import ParallelThunk


def functions(compiled):
    return compiled.compilation.code().unit.functions


def test_a_tiny_program_is_cold_and_its_loop_is_not():
    def step(x):
        return x * 3 % 11

    assert all(each.is_cold for each in functions(Compiled(step, whole(8)).check()))
    looped = Compiled(lambda x: lax.fori_loop(0, 5000, lambda _, x: step(x), step(x)), whole(8)).check()
    assert any("br i1" in each.body_text() and not each.is_cold for each in functions(looped))


def test_a_long_body_is_cut_into_functions_that_keep_its_small_state():
    def function(x, w):
        def body(state):
            count, x, total = state
            for n in range(30):
                x = jnp.roll(x @ w, n + 1) % 5
                total = (total + x[n]) % 1000
            inner = lax.while_loop(lambda s: s[0] < total % 4, lambda s: (s[0] + 1, (s[1] @ w) % 3), (0.0, x))
            return count + 1, inner[1], total + inner[0]

        return lax.while_loop(lambda state: state[0] < 3, body, (0, x, 0.0))

    compiled = Compiled(function, whole(100), whole(100, 100)).check()
    assert sum(each.result is not None for each in functions(compiled)) > 3


def network(rows, last=jnp.tanh):
    return fusel.jit(lambda x, w: last(jnp.sort(x @ w, axis=1))).lower(whole(rows, 96), whole(96, 192))


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """The sizes of the texts that LLVM is given, with the cache on."""
    sizes, start = [], objects.start_object
    monkeypatch.delenv("FUSEL_CACHE")
    monkeypatch.setenv("FUSEL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(image_sections, "compiler_identity", lambda: "the compiler under test")
    monkeypatch.setattr(kept_objects, "_recent", type(kept_objects._recent)())

    def noted(text, *arguments, is_cold=False, **options):
        sizes.append(0 if is_cold else len(text))
        return start(text, *arguments, is_cold=is_cold, **options)

    monkeypatch.setattr(objects, "start_object", noted)
    return sizes


@pytest.mark.parametrize("place", ["memory", "disk", "damaged disk", "nowhere"])
def test_an_edited_program_gives_llvm_only_what_is_new(kept, tmp_path, monkeypatch, place):
    fusel.compile(network(336))
    first, files = sum(kept), list(tmp_path.glob("functions-*/*.fusel"))
    kept.clear()
    for path in files if place in ("memory", "damaged disk") else ():
        path.write_bytes(path.read_bytes()[:-9])
    if "disk" in place:
        kept_objects._recent.clear()
    if place == "nowhere":
        monkeypatch.setenv("FUSEL_CACHE", "0")
    x, w = whole(336, 96), whole(96, 192)
    assert np.array_equal(fusel.compile(network(336, abs))(x, w), abs(np.sort(x @ w, axis=1)))
    assert (sum(kept) < first / 2) == (place in ("memory", "disk"))


def test_threads_compile_at_once_and_get_the_same_code(monkeypatch):
    module = network(100)
    expected = fusel.compile(module, threads=1).executable.image.objects
    monkeypatch.setenv("FUSEL_THREADS", "4")
    with ThreadPoolExecutor(3) as pool:
        programs = list(pool.map(fusel.compile, [module] * 3))
    assert len(expected) > 1
    assert [program.executable.image.objects for program in programs] == [expected] * 3


def test_a_piece_of_a_parallel_trip_keeps_what_other_trips_write(monkeypatch):
    monkeypatch.setattr(link, "cut_sequence", lambda steps, _: [(steps, True)])

    def trip(x):
        return lax.while_loop(
            lambda s: s[0] < 300 + x[0], lambda s: (s[0] + 1, s[1][::-1] * 3 % 7), (0.0, x)
        )[1][0]

    compiled = Compiled(
        lambda xs: jnp.sort(lax.map(trip, xs)), whole(64, 200), parallel_cycles=60, launch_cycles=3
    )
    assert any(isinstance(thunk, ParallelThunk) for thunk in walk(compiled.compilation.thunks.thunks))
    expected = compiled.run(threads=1)
    assert all(np.array_equal(compiled.run(threads=4), expected) for _ in range(30))


def test_cold_code_may_shuffle_what_it_loads():
    """LLVM aborts if it may merge these loads."""
    text = """x = f32[8,12] parameter(0)
      y = f32[12,8] parameter(1)
      d = f64[8] dot(x, y), lhs_contracting_dims={1}, rhs_contracting_dims={0},
        lhs_batch_dims={0}, rhs_batch_dims={1}
      ROOT b = f64[6,6,8] broadcast(d), dimensions={2}"""
    Compiled(text, whole(8, 12), whole(12, 8)).check()
