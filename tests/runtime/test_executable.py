import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.images import add_image, copy_image, f32, host_call_image, make_image

from fusel.errors import ArgumentError, ExecutionError, UnsupportedError
from fusel.hlo.dtype import DType
from fusel.hlo.shape import TOKEN, Shape, TupleShape
from fusel.native.abi import Context, read_context
from fusel.native.system_calls import system_calls
from fusel.native.types import F32, POINTER, S32
from fusel.runtime import executable
from fusel.runtime.executable import Executable
from fusel.runtime.lowlevel.library import native_runtime

X = np.arange(6, dtype=np.float32)


@pytest.fixture(scope="module")
def add():
    return Executable(add_image(6))


def test_plain_arguments_never_reach_python(add, monkeypatch):
    monkeypatch.setattr("fusel.hlo.arguments.check_arguments", None)
    assert add(X, X).tolist() == (2 * X).tolist()


def unaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype)
    moved[:] = x
    return moved


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: np.repeat(x, 2)[::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(x.tobytes(), x.dtype),
        lambda x: x.view(np.recarray),
        unaligned,
    ],
)
def test_odd_arrays_give_the_same_result(add, disguise):
    assert add(X, disguise(X)).tolist() == (2 * X).tolist()


def test_fortran_order_is_converted():
    matrix = np.asfortranarray(X.reshape(2, 3))
    assert Executable(copy_image([f32(2, 3)], f32(2, 3)))(matrix).tolist() == matrix.tolist()


@pytest.mark.parametrize(
    "wrong", [X[:5], X.astype(np.int32), X.reshape(6, 1), X.astype(np.float64), "x", None]
)
def test_a_wrong_argument_is_named(add, wrong):
    with pytest.raises(ArgumentError, match=r"argument 1: expected f32\[6\]"):
        add(X, wrong)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_wrong_number_of_arguments_is_refused(add, count):
    with pytest.raises(ArgumentError, match="expected 2 arguments"):
        add(*[X] * count)


def test_tuples_tokens_empty_arrays_and_constants():
    half = Shape(DType.BF16, ())
    result = TupleShape((TupleShape((f32(6), TupleShape(()), TOKEN)), f32(0, 3), TupleShape((half, f32(6)))))
    image = copy_image([TupleShape((f32(6), TOKEN)), f32(0, 3), half], result, constants=(X + 1,))
    (x, nothing, token), empty, (scalar, constant) = Executable(image)((X, None), np.zeros((0, 3), "f4"), 1.5)
    assert (x.tolist(), nothing, token.dtype, empty.shape) == (X.tolist(), (), np.dtype("V0"), (0, 3))
    assert (scalar.dtype, float(scalar), constant.tolist()) == (half.dtype.numpy, 1.5, (X + 1).tolist())


def test_a_result_may_be_the_empty_tuple():
    assert Executable(copy_image([], TupleShape(())))() == ()


def test_calls_leak_no_references(add):
    strided = np.repeat(X, 2)[::2]
    before = sys.getrefcount(X), sys.getrefcount(strided), sys.getallocatedblocks()
    for _ in range(2000):
        add(X, X), add(X, strided)
    assert (sys.getrefcount(X), sys.getrefcount(strided)) == before[:2]
    assert sys.getallocatedblocks() < before[2] + 1000


def test_the_builtin_outlives_its_executable():
    call = Executable(add_image(6)).call
    gc.collect()
    assert call(X, X).tolist() == (2 * X).tolist()


@pytest.mark.parametrize("size", [1, 1000, 40_000, 600_000])
def test_results_are_aligned_and_reused_only_once_every_view_is_gone(size):
    run, x = Executable(copy_image([f32(size)], f32(size))), np.ones(size, np.float32)
    first = run(x)
    address, view = first.ctypes.data, first[size // 2 :]
    del first
    others = [run(x * n) for n in (2, 3, 4)]
    assert all(other.ctypes.data % 64 == 0 and other.flags.writeable for other in others)
    assert [set(array.tolist()) for array in (view, *others)] == [{1}, {2}, {3}, {4}]
    del view
    assert address in [result.ctypes.data for result in (run(x), run(x))] or size == 1


def test_idle_memory_is_bounded(monkeypatch):
    runtime = native_runtime()
    monkeypatch.setattr(runtime, "idle_limit", 1 << 20)
    for size in [*range(1000, 200_000, 7919), 1 << 20]:
        runtime.empty(f32(size))
        assert 0 < runtime.idle_bytes <= 1 << 20


def test_a_call_that_cannot_fit_gives_its_size():
    run = Executable(make_image(lambda *_: None, [], f32(1 << 48)))
    with pytest.raises(ExecutionError, match=f"cannot allocate {1 << 50} bytes"):
        run()


def test_a_refusal_by_the_system_gives_the_size_too(monkeypatch):
    monkeypatch.setattr(executable, "memory_bytes", lambda: 1 << 62)
    run = Executable(make_image(lambda *_: None, [], TupleShape((f32(3), f32(1 << 56), f32(3)))))
    with pytest.raises(ExecutionError, match=f"cannot allocate {1 << 58} bytes"):
        run()


def test_concurrent_calls_keep_their_own_scratch():
    def write(f, context, inputs, outputs, scratch):
        f.copy(scratch, f.load(POINTER, inputs), 4096)
        system_calls(f).yield_core()
        f.copy(f.load(POINTER, outputs), scratch, 4096)

    run = Executable(make_image(write, [f32(1024)], f32(1024), arena_bytes=4096))

    def is_right(n):
        return all((run(np.full(1024, n, np.float32)) == n).all() for _ in range(50))

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(is_right, range(6)))


def test_a_callback_gets_copies_and_may_call_a_program(add):
    def callback(x):
        x += 1
        return [add(x, x)]

    assert Executable(host_call_image(f32(6)), callbacks=[callback])(X).tolist() == [2, 4, 6, 8, 10, 12]
    assert X.tolist() == [0, 1, 2, 3, 4, 5]


def test_a_callbacks_exception_reaches_the_caller_and_the_next_call_works():
    run = Executable(host_call_image(f32()), callbacks=[lambda x: [np.float32(1 / int(x))]])
    with pytest.raises(ZeroDivisionError):
        run(0.0)
    assert run(4.0) == 0.25


@pytest.mark.parametrize(
    ("returned", "message"),
    [(X, "a sequence"), ([], "1 arrays, not 0"), ([X[:2]], r"f32\[6\]"), ([X.astype("i4")], "not int32")],
)
def test_a_callbacks_results_are_checked(returned, message):
    with pytest.raises(ExecutionError, match=message):
        Executable(host_call_image(f32(6)), callbacks=[lambda x: returned])(X)


@pytest.mark.parametrize("count", [0, 1, 2])
def test_keyword_arguments_are_refused(add, count):
    with pytest.raises(ArgumentError, match=r"by position, not by name \(y\)"):
        add.call(*[X] * count, y=X)


def test_an_unbound_callback_is_an_error():
    with pytest.raises(ArgumentError, match="host callback 0"):
        Executable(host_call_image(f32(6)))(X)


def test_library_routines_are_bound_in_the_order_listed():
    def write(f, context, inputs, outputs, scratch):
        x, size, stride = f.load(POINTER, inputs), f.stack(4), f.stack(4)
        f.store(f.constant(S32, 6), size)
        f.store(f.constant(S32, 1), stride)
        sdot = f.load(POINTER, read_context(f, context, Context.LAPACK), 1)
        f.store(f.call(sdot, F32, size, x, stride, x, stride), f.load(POINTER, outputs))

    assert Executable(make_image(write, [f32(6)], f32(), lapack_routines=("spotrf", "sdot")))(X) == 55


def test_an_unknown_routine_is_refused():
    with pytest.raises(UnsupportedError, match="'system'"):
        Executable(make_image(lambda *_: None, [], f32(), lapack_routines=("system",)))


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True, 10**6, np.ones(2, int)])
def test_a_bad_number_of_threads_is_refused(add, threads):
    with pytest.raises(ArgumentError, match="threads must be"):
        Executable(add.image, threads)


@pytest.mark.parametrize("setting", ["0", "-2", "many", "2.5"])
def test_a_bad_thread_setting_is_refused(add, setting, monkeypatch):
    monkeypatch.setenv("FUSEL_THREADS", setting)
    with pytest.raises(ArgumentError, match="FUSEL_THREADS must be"):
        Executable(add.image)


def test_the_thread_setting_is_only_a_default(add, monkeypatch):
    monkeypatch.setenv("FUSEL_THREADS", "5")
    assert (Executable(add.image).threads, Executable(add.image, 3).threads) == (5, 3)
