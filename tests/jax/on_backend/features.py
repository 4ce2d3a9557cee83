"""Tests that `test_backend.py` runs in one process with JAX_PLATFORMS=fusel."""

import gc
import warnings
import weakref

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental import checkify, io_callback

import fusel
from fusel.hlo.tolerance import mismatch

X = np.float32([1, 2, 3])
FUSEL, CPU = jax.devices()[0], jax.devices("cpu")[0]


def assert_same_as_stock(function, *arrays):
    results = []
    for device in FUSEL, CPU:
        with jax.default_device(device):
            leaves = jax.tree.leaves(jax.jit(function)(*arrays))
        assert all(leaf.device == device for leaf in leaves)
        results.append(leaves)
    assert mismatch(*results) is None


def test_the_backend_is_the_default_and_has_one_device():
    assert jax.default_backend() == "fusel"
    assert jax.devices() == jax.local_devices() == [FUSEL]
    assert (FUSEL.id, FUSEL.process_index, str(FUSEL)) == (0, 0, "fusel:0")


def test_eager_operations_run_on_it():
    y = (jnp.arange(6.0).reshape(2, 3).T @ jnp.ones(2)).at[1].add(10)
    assert y.device == FUSEL
    assert y.tolist() == [3, 15, 7]


def test_subnormals_show_that_xla_is_not_what_runs():
    assert jnp.float32(2.0**-126) * 0.5 == np.float32(2.0**-127)
    assert np.asarray(jnp.float32(2.0**-126) * 0.5) > 0


@pytest.mark.parametrize(
    "dtype",
    [bool, "i1", "u2", "f2", "f4", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4],
)
def test_arrays_of_any_strides_go_there_and_back(dtype):
    whole = (np.arange(24) % 7).astype(dtype).reshape(2, 3, 4)
    for host in (
        whole,
        whole.T,
        whole[::-1, 1:, ::2],
        whole[:0],
        whole[1, 1, 1],
        np.broadcast_to(whole[0], (2, 3, 4)),
    ):
        array = jax.device_put(host)
        assert mismatch(array, host, exact=True) is None
    assert mismatch(jax.device_put(whole)[1], whole[1], exact=True) is None


def test_an_array_does_not_change_with_its_source():
    host = X.copy()
    array = jax.device_put(host)
    host[0] = 9
    assert array.tolist() == X.tolist()


def test_a_numpy_view_is_free_and_outlives_deletion():
    array = jnp.asarray(X) * 2
    view = np.asarray(array)
    assert view.ctypes.data == array.unsafe_buffer_pointer() and not view.flags.writeable
    array.delete()
    others = [jnp.asarray(X) * 3 for _ in range(10)]
    assert view.tolist() == [2, 4, 6] and others[0].tolist() == [3, 6, 9]


def test_arrays_are_copied_within_and_between_backends():
    array = jnp.asarray(X)
    copies = [jax.device_put(array, FUSEL, may_alias=False), array.copy(), jax.device_put(array, CPU)]
    copies.append(jax.device_put(copies[-1], FUSEL))
    array.delete()
    assert [copy.device for copy in copies] == [FUSEL, FUSEL, CPU, FUSEL]
    assert all(copy.tolist() == X.tolist() for copy in copies)


def test_only_donated_arguments_are_deleted():
    given, kept = jnp.asarray(X), jnp.asarray(X)
    add = jax.jit(lambda x, y: y + x, donate_argnums=1)
    with warnings.catch_warnings(action="error"):
        assert add(kept, given).tolist() == [2, 4, 6]
    assert given.is_deleted() and not kept.is_deleted()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        add(kept, given)


def test_64_bit_mode_works():
    with jax.enable_x64():
        assert (jnp.float64(1) + 2.0**-50).item() == 1 + 2.0**-50
        assert (jnp.int64(2**40) + 1).item() == 2**40 + 1


def test_random_keys_give_the_stock_numbers():
    def draw(seed):
        first, second = jax.random.split(jax.random.key(seed))
        return jax.random.bits(first, (5,)), jax.random.normal(second, (5,))

    assert_same_as_stock(draw, 7)
    assert jax.random.key_data(jax.random.fold_in(jax.random.key(0), 1)).device == FUSEL


def test_linear_algebra_agrees():
    def factor(a):
        square = a @ a.T + jnp.eye(5)
        return jnp.linalg.solve(square, a), jnp.linalg.cholesky(square), jnp.linalg.svdvals(a)

    assert_same_as_stock(factor, np.random.default_rng(0).standard_normal((5, 4), np.float32))


def test_platform_dependent_code_takes_the_cpu_branch():
    assert jax.lax.platform_dependent(X, cpu=jnp.negative, tpu=jnp.abs).tolist() == [-1, -2, -3]


def test_large_closed_over_arrays_and_refs_work():
    table, total = np.arange(3000, dtype=np.float32), jax.new_ref(jnp.zeros(()))

    @jax.jit
    def accumulate(index):
        total[...] += jnp.asarray(table)[index]

    accumulate(2999), accumulate(1)
    assert total[...] == 3000


def test_programs_with_equal_text_keep_their_own_callbacks():
    for function in np.sin, np.cos:
        result = jax.jit(lambda x, function=function: jax.pure_callback(function, x, x))(X)
        assert result.device == FUSEL and result.tolist() == function(X).tolist()


def test_ordered_effects_and_prints_keep_their_order(capsys):
    @jax.jit
    def count(x):
        io_callback(lambda x: print("start", x), None, x, ordered=True)
        jax.lax.fori_loop(0, 2, lambda i, _: io_callback(print, None, x + i, ordered=True), None)

    count(10), count(20)
    jax.effects_barrier()
    jax.jit(lambda x: jax.debug.print("x={}", x, ordered=True))(1)
    assert capsys.readouterr().out.splitlines() == ["start 10", "10", "11", "start 20", "20", "21", "x=1"]


def test_a_program_may_have_no_arguments_and_no_results(capsys):
    assert jax.jit(lambda: jax.debug.print("called"))() is None
    assert capsys.readouterr().out == "called\n"


def test_an_array_too_large_for_the_machine_is_refused():
    dims = 2**20, 2**20
    for make in lambda: jnp.zeros(dims), lambda: jax.device_put(np.broadcast_to(X[0], dims)):
        with pytest.raises(jax.errors.JaxRuntimeError, match="out of memory"):
            make()


def test_a_callbacks_exception_is_reported_and_the_next_call_works():
    def check(x):
        if x < 0:
            raise KeyError("negative")
        return x

    checked = jax.jit(lambda x: jax.pure_callback(check, x, x))
    for _ in range(2):  # JAX's first call and its later ones take different paths.
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="KeyError: 'negative'"):
            checked(-1.0)
        assert checked(1.0) == 1


def test_checkify_and_nan_debugging_work():
    error, _ = jax.jit(checkify.checkify(lambda x: checkify.check(x > 0, "not positive")))(-1)
    assert "not positive" in error.get()
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        jnp.log(-1.0)


def test_equinox_raises_its_own_runtime_error():
    import equinox

    checked = equinox.filter_jit(lambda x: equinox.error_if(x, x < 0, "below zero"))
    for _ in range(2):
        with pytest.raises(equinox.EquinoxRuntimeError, match="below zero"):
            checked(jnp.float32(-1))
        assert checked(jnp.float32(1)) == 1


def test_a_mesh_of_one_device_works():
    mesh = jax.sharding.Mesh([FUSEL], "i")
    total = jax.shard_map(lambda x: jax.lax.psum(x, "i"), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
    assert jax.jit(total)(X).tolist() == X.tolist()
    assert jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(X[None]).tolist() == [X.tolist()]


def test_a_program_for_several_devices_is_refused_by_name():
    text = """module @pair attributes {mhlo.num_partitions = 2 : i32} {
      func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }
    }"""
    with pytest.raises(jax.errors.JaxRuntimeError, match="pair is a program for 2 devices"):
        FUSEL.client.compile_and_load(text, [FUSEL])


def test_a_foreign_custom_call_is_refused_by_name():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"NOT_FOUND: .*their_kernel"):
        jax.ffi.ffi_call("their_kernel", jax.ShapeDtypeStruct((3,), X.dtype))(X)


def test_ahead_of_time_compiling_and_exports_work():
    double = jax.jit(lambda x: x * 2)
    compiled = double.lower(X).compile()
    assert compiled(X).tolist() == jax.export.export(double)(X).call(X).tolist() == [2, 4, 6]
    assert compiled.memory_analysis().argument_size_in_bytes == X.nbytes


def test_a_dropped_program_frees_its_callback():
    def callback(x):
        return x

    jax.jit(lambda x, callback=callback: jax.pure_callback(callback, x, x))(X)
    reference = weakref.ref(callback)
    del callback
    jax.clear_caches()
    gc.collect()
    assert reference() is None


def test_fusel_jit_uses_the_backend_and_never_xla():
    halve, tiny = fusel.jit(lambda x: x * 0.5), np.float32(2.0**-126)
    for device in FUSEL, FUSEL, CPU, CPU, FUSEL:
        result = halve(jax.device_put(tiny, device))
        assert result.device == device and np.asarray(result) == tiny / 2  # XLA would flush it to zero.
    assert fusel.evaluate(halve.lower(X), X).tolist() == [0.5, 1, 1.5]
    assert jax.grad(halve)(1.0) == 0.5
