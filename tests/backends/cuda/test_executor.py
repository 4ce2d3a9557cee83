"""The executor, on the fake driver or, where a test does not look inside that, on a GPU."""

import ctypes
import gc
import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from cuda.bindings import driver as real
from support.gpu.driver import FakeDriver, Status
from support.gpu.use import check_on_gpu, entry

import fusel
from fusel.backends.cuda.running import arrays, cublas, device, driver
from fusel.cli import main
from fusel.errors import ArgumentError, ExecutionError, UnsupportedError
from fusel.runtime import Executor

X = np.arange(6, dtype=np.float32).reshape(2, 3)
NEGATE = entry("x = f32[2,3] parameter(0)\nROOT r = f32[2,3] negate(x)")
TWO_PRODUCTS = entry("""
  x = f32[64,64] parameter(0)
  y = f32[64,64] parameter(1)
  n = f32[64,64] negate(x)
  p = f32[64,64] dot(n, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  q = f32[64,64] dot(y, n), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT r = f32[64,64] subtract(p, q)
""")


def doubling(limit):
    """Doubles an array `limit` times, where that is the text of an `s32[]` instruction."""
    state = "(s32[], s32[], f32[2,3])"
    unpack = f"""
      s = {state} parameter(0)
      i = s32[] get-tuple-element(s), index=0
      n = s32[] get-tuple-element(s), index=1
      x = f32[2,3] get-tuple-element(s), index=2
    """
    condition = f"condition {{ {unpack}\n ROOT r = pred[] compare(i, n), direction=LT }}"
    body = f"""body {{ {unpack}
      one = s32[] constant(1)
      j = s32[] add(i, one)
      y = f32[2,3] add(x, x)
      ROOT r = {state} tuple(j, n, y)
    }}"""
    main = f"""
      x = f32[2,3] parameter(0)
      n = s32[] {limit}
      zero = s32[] constant(0)
      s = {state} tuple(zero, n, x)
      w = {state} while(s), condition=condition, body=body
      ROOT r = f32[2,3] get-tuple-element(w), index=2
    """
    return entry(main, condition, body)


def on_gpu(array):
    return arrays.DeviceArray(device.open_gpu(0), arrays.upload(device.open_gpu(0), array))


class Foreign:
    """Another library's array on the GPU. `change` edits its `DLTensor`."""

    def __init__(self, array, change=lambda tensor: None):
        self.array, self.change = on_gpu(array), change

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream):
        assert stream > 2  # The lower numbers name the default streams.
        capsule = self.array.__dlpack__()
        self.change(arrays._tensor_in(capsule))
        return capsule


# Machines without a GPU.


def no_bindings():
    raise ImportError


def no_library(*_):
    raise RuntimeError


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda fake, patch: patch.setattr(driver, "load_bindings", no_bindings),
            r"pip install 'fusel\[cuda\]'",
        ),
        (lambda fake, patch: setattr(fake, "cuInit", no_library), "no NVIDIA driver"),
        (lambda fake, patch: fake.failures.update(cuInit=Status.CUDA_ERROR_NO_DEVICE), "no NVIDIA GPU"),
        (lambda fake, patch: setattr(fake, "capability", (7, 5)), "capability 7.5, and fusel needs 8.0"),
        (
            lambda fake, patch: setattr(fake, "version", 12_040),
            "for CUDA 12.4, and fusel needs one for CUDA 13",
        ),
    ],
)
def test_a_machine_that_cannot_run_cuda_says_why_and_still_runs_the_cpu(spoil, message, emulator):
    with pytest.MonkeyPatch.context() as patch:
        spoil(emulator, patch)
        with pytest.raises(UnsupportedError, match=f"cannot use the device 'cuda': .*{message}"):
            fusel.compile(NEGATE, device="cuda")
        np.testing.assert_array_equal(fusel.compile(NEGATE)(X), -X)


def test_only_a_program_with_large_products_needs_cublas(emulator):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cublas, "load_library", no_library)
        check_on_gpu(NEGATE)
        with pytest.raises(UnsupportedError, match="need cuBLAS"):
            fusel.compile(TWO_PRODUCTS, device="cuda")


# The front doors.


def test_the_commands_run_profile_and_dump_for_a_gpu(gpu, tmp_path):
    (path := tmp_path / "m.hlo").write_text(doubling("constant(20)"))
    ran = CliRunner().invoke(main, ["run", str(path), "--device", "cuda", "--check", "--profile"])
    assert ran.exit_code == 0 and "agree with the interpreter" in ran.output and "GB/s" in ran.output
    assert ".target sm_80" in CliRunner().invoke(main, ["dump", str(path), "--stage", "ptx"]).output
    group = CliRunner().invoke(main, ["run", str(path), str(path), "--device", "cuda"])
    assert group.exit_code != 0 and "one device" in group.output


def test_a_jitted_function_branches_and_calls_back_to_the_host(gpu):
    jax = pytest.importorskip("jax")

    @fusel.jit(device="cuda")
    def function(x, index):
        def on_host(x):
            return jax.pure_callback(
                lambda x: np.asarray(x)[::-1], jax.ShapeDtypeStruct(x.shape, x.dtype), x + 1
            )

        return jax.lax.switch(index, [lambda x: x * 2, on_host, lambda x: x - 1], x)

    for index, expected in enumerate([X * 2, X[::-1] + 1, X - 1]):
        np.testing.assert_array_equal(function(X, index), expected)
    with pytest.raises(ArgumentError, match="no device 'tpu'"):
        fusel.jit(abs, device="tpu")


def test_a_program_is_enqueued_only_on_a_cuda_stream_and_cannot_be_saved(gpu, tmp_path):
    program = fusel.compile(NEGATE, device="cuda")
    np.testing.assert_array_equal(program.enqueue(Executor("cuda").create_stream(), X).result(), -X)
    assert program.memory.result_bytes == X.nbytes
    with pytest.raises(ArgumentError, match="cuda stream"):
        program.enqueue(Executor("host").create_stream(), X)
    with pytest.raises(UnsupportedError, match="cannot be saved"):
        program.save(tmp_path / "m.fusel")


def test_streams_copy_fill_wait_and_time(gpu):
    with Executor("cuda") as executor:
        first, second = executor.create_stream(), executor.create_stream()
        a, b = (executor.allocate((2, 3), np.float32) for _ in range(2))
        event, timer, result = executor.create_event(), executor.create_timer(), np.empty((3, 2), ">f4").T
        first.start_timer(timer).copy(a, X).fill32(a, 0x3F800000, 8).zero(a, 4).stop_timer(timer).record(
            event
        )
        second.wait_for(event).copy(b, a).copy(result, b).synchronize()
        assert result.tolist() == [[0, 1, 2], [3, 4, 5]] and timer.nanoseconds > 0
        np.testing.assert_array_equal(fusel.compile(NEGATE, device="cuda")(b), -X)


def test_threads_call_one_program_at_once(gpu):
    program = fusel.compile(doubling("parameter(1)"), device="cuda")
    with ThreadPoolExecutor(4) as pool:
        for count, result in enumerate(pool.map(lambda count: program(X, count), range(12))):
            np.testing.assert_array_equal(result, X * 2**count)


# Graphs and streams.


def test_a_counted_loop_is_replayed_as_one_graph_and_never_read_back(emulator):
    check_on_gpu(doubling("constant(100)"))
    assert emulator.calls["cuStreamBeginCapture"] == 1 and emulator.calls["cuGraphLaunch"] == 99
    assert emulator.calls["cuMemcpyDtoHAsync"] == 1


def test_a_graph_is_replayed_only_on_the_addresses_that_it_captured(emulator):
    program, kept = fusel.compile(NEGATE, device="cuda"), []
    for number in range(6):
        np.testing.assert_array_equal(program(X + number), -X - number)
    assert emulator.calls["cuGraphLaunch"] >= 4 and emulator.calls["cuMemAlloc"] <= 5
    for number in range(12):
        kept.append(program(on_gpu(X + number)))
    assert [np.asarray(each)[0, 0] for each in kept] == [-number for number in range(12)]


def test_independent_products_run_on_streams_of_their_own_also_in_a_graph(emulator):
    program, rng = fusel.compile(TWO_PRODUCTS, device="cuda"), np.random.default_rng(0)
    for _ in range(8):
        x, y = rng.integers(0, 5, (2, 64, 64)).astype(np.float32)
        np.testing.assert_array_equal(program(x, y), y @ x - x @ y)
    assert len(emulator.cublas.streams_used) == 2 and emulator.calls["cuGraphLaunch"]


def test_a_capture_that_another_thread_spoils_gives_way_to_plain_launches(emulator):
    emulator.failures["capture"] = True
    check_on_gpu(doubling("constant(100)"))
    assert not emulator.failures
    assert (emulator.calls["cuStreamBeginCapture"], emulator.calls["cuGraphInstantiate"]) == (2, 1)


def test_a_graph_is_not_replayed_on_new_memory_at_an_old_address(emulator):
    program = fusel.compile(doubling("constant(100)"), device="cuda")
    for generation in (0, 0, 0, 1):
        emulator.generation, before = generation, emulator.calls["cuGraphInstantiate"]
        program(X)
        gc.collect(0)
    assert emulator.calls["cuGraphInstantiate"] > before


def test_a_cublas_handle_is_destroyed_in_its_context(emulator):
    check_on_gpu(TWO_PRODUCTS)
    device.open_gpu(0)._idle_lanes.clear()
    assert emulator.cublas.destroyed == 2


@pytest.mark.parametrize("bits", [32, 64])
def test_negate_and_abs_change_only_the_sign_of_a_nan(gpu, bits):
    text = entry(f"""
      x = f{bits}[1] parameter(0)
      n = f{bits}[1] negate(x)
      a = f{bits}[1] abs(x)
      ROOT r = f{bits}[2] concatenate(n, a), dimensions={{0}}
    """)
    nan = np.array([-2], f"i{bits // 8}")
    result = fusel.compile(text, device="cuda")(nan.view(f"f{bits // 8}"))
    assert result.view(nan.dtype).tolist() == [2 ** (bits - 1) - 2] * 2


def test_rng_draws_anew_when_a_graph_is_replayed(gpu):
    text = entry(
        "a = f32[] constant(0)\nb = f32[] constant(1)\nr = f32[4] rng(a, b), distribution=rng_normal"
    )
    program = fusel.compile(text, device="cuda")
    assert len({program().tobytes() for _ in range(4)}) == 4


def test_a_profile_has_the_times_of_the_gpus_events(emulator):
    profile = fusel.compile(NEGATE, device="cuda").profile(X)
    np.testing.assert_array_equal(profile.result, -X)
    assert profile.root.busy_nanoseconds == 1_000_000


def test_a_dropped_program_gives_back_its_module_and_graphs(emulator):
    check_on_gpu(doubling("constant(100)"))
    gc.collect()
    assert not {kind for kind, _ in emulator.objects.values()} & {
        real.CUmodule,
        real.CUgraph,
        real.CUgraphExec,
    }


# Failures.


def test_a_drivers_error_fails_its_stream_and_no_other(emulator):
    executor = Executor("cuda")
    failing, healthy, memory = executor.create_stream(), executor.create_stream(), executor.allocate(8)
    emulator.failures["cuMemsetD8Async"] = Status.CUDA_ERROR_INVALID_VALUE
    with pytest.raises(ExecutionError, match="cuMemsetD8Async failed with CUDA_ERROR_INVALID_VALUE"):
        failing.zero(memory).synchronize()
    healthy.zero(memory).synchronize()
    assert healthy.ok and not failing.ok


@pytest.mark.parametrize("function", ["cuLaunchKernel", "cuStreamWaitEvent", "cuGraphInstantiate", "cublas"])
def test_a_call_that_fails_during_a_capture_leaves_the_program_usable(function, emulator):
    program, x = fusel.compile(TWO_PRODUCTS, device="cuda"), on_gpu(np.eye(64, dtype=np.float32))
    program(x, x)
    emulator.failures[function] = Status.CUDA_ERROR_UNKNOWN
    with pytest.raises(ExecutionError, match=f"{function}.* failed with CU"):
        program(x, x)
    assert emulator.calls["cuStreamBeginCapture"] == emulator.calls["cuStreamEndCapture"] == 1
    assert not np.asarray(program(x, x)).any()


def test_the_pool_gives_up_idle_memory_before_it_runs_out(emulator):
    executor = Executor("cuda")
    executor.allocate(100).free()
    emulator.failures["cuMemAlloc"] = Status.CUDA_ERROR_OUT_OF_MEMORY
    with executor.allocate(200):
        assert list(emulator.machine.allocations.values()) == [208]
    with pytest.raises(ExecutionError, match="the GPU is out of memory"):
        executor.allocate(2**40)


# DLPack.


def test_results_stay_on_the_gpu_if_an_argument_is_there(gpu):
    result = fusel.compile(NEGATE, device="cuda")(Foreign(X))
    assert result.__dlpack_device__() == (2, 0)
    tensor = arrays._tensor_in(capsule := result.__dlpack__(stream=1, max_version=(1, 0)))
    assert (tensor.data, tensor.device_type, tensor.code, tensor.bits) == (result.region.address, 2, 2, 32)
    assert tensor.shape[:2] == [2, 3] and capsule
    np.testing.assert_array_equal(result, -X)


def test_an_exported_array_lives_as_long_as_its_capsule(emulator):
    array = on_gpu(X)
    address, capsule = array.region.address, array.__dlpack__()
    del array
    assert address in emulator.machine.allocations
    del capsule
    assert address not in emulator.machine.allocations


def test_a_foreign_array_that_is_not_aligned_is_copied_first(gpu):
    def skip_first(tensor):
        tensor.byte_offset, tensor.shape[0] = 4, 20000

    program = fusel.compile(entry("x = f32[20000] parameter(0)\nROOT r = f32[20000] abs(x)"), device="cuda")
    x = np.arange(20001, dtype=np.float32)
    np.testing.assert_array_equal(program(Foreign(x, skip_first)), x[1:])


def test_a_foreign_array_of_the_wrong_type_or_order_is_refused(gpu):
    def by_columns(tensor):
        tensor.strides = strides

    program, strides = fusel.compile(NEGATE, device="cuda"), (ctypes.c_int64 * 2)(1, 2)
    with pytest.raises(ArgumentError, match=r"argument 0: expected f32\[2,3\], got s32\[2,3\]"):
        program(Foreign(X.astype(np.int32)))
    with pytest.raises(ArgumentError, match="contiguous and row-major"):
        program(Foreign(X, by_columns))
    with pytest.raises(ArgumentError, match="expected 1 argument, got 2"):
        program(Foreign(X), X)


# The fake against the installed bindings.

FUNCTIONS = [name for name in vars(FakeDriver) if name.startswith("cu")]


def test_the_fake_has_the_signatures_of_the_bindings():
    for name in FUNCTIONS:
        own = list(inspect.signature(getattr(FakeDriver, name)).parameters)[1:]
        assert own == list(inspect.signature(getattr(real, name)).parameters), name


def test_the_bindings_accept_the_arguments_of_every_call(emulator):
    """Without a driver, a function converts its arguments and only then fails to load the library."""
    try:
        real.cuDriverGetVersion()
        pytest.skip("the made-up handles must not reach a real driver")
    except RuntimeError:
        pass
    program, x = fusel.compile(TWO_PRODUCTS, device="cuda"), Foreign(np.eye(64, dtype=np.float32))
    for call in (program.profile, program, program):
        call(x, x)
    np.asarray(x.array)
    executor = Executor("cuda")
    a, b = executor.allocate(8), executor.allocate(8)
    executor.create_stream().zero(a).fill32(a, 1).copy(b, a).synchronize()
    device.open_gpu(0)._idle_lanes.clear()
    del program, x, call
    gc.collect()
    assert sorted(emulator.examples) == sorted(FUNCTIONS)
    for name, arguments in emulator.examples.items():
        with pytest.raises(RuntimeError):
            getattr(real, name)(*arguments)
