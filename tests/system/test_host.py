"""Both sides of the seam, on whichever system this is."""

import ctypes
import os
import threading
import time

import numpy as np
import pytest
from support.systems import let_everyone_write

import fusel
from fusel.compiler.store.files import replacing
from fusel.native.abi import KERNEL_PARAMETERS
from fusel.native.backend import Library
from fusel.native.emission import emit_object
from fusel.native.system_calls import system_calls
from fusel.native.target import host_target
from fusel.native.types import POINTER, S64, U8
from fusel.native.unit import Unit
from fusel.system import host

KEPT = []


def run(write, *words):
    """`write(f, system, table)` gets the address of eight words, which are returned."""
    unit, table = Unit(host_target()), np.array([*words, *[0] * (8 - len(words))], np.int64)
    f = unit.define("run", [POINTER], is_exported=True)
    write(f, system_calls(f), f.parameters[0])
    library = Library([emit_object(unit.text(), unit.target)], ["run"])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("run"))(table.ctypes.data)
    return table.tolist()


def test_the_machine_is_described():
    assert 1 <= host.processor_count() <= os.cpu_count()
    assert 1 << 28 < host.memory_bytes() < 1 << 48
    assert all(level >= 1 and 1 << 12 <= size < 1 << 32 for level, size in host.data_cache_bytes().items())


def test_a_private_file_is_trusted_until_others_may_write_it(tmp_path):
    with host.create(path := tmp_path / "é 文", is_private=True) as file:
        file.write(b"a\r\n\x1a\n")
    with pytest.raises(FileExistsError):
        host.create(path, is_private=True)
    with host.open_trusted(path) as file:
        assert file.read() == b"a\r\n\x1a\n"
    let_everyone_write(path)
    for untrusted in (path, tmp_path, tmp_path / "absent"):
        with pytest.raises(OSError):
            host.open_trusted(untrusted)


def test_a_file_is_replaced_though_someone_is_reading_it(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with open(path, "rb") as reader:
        mapped = host.map(reader)
        (closer := threading.Timer(0.02, reader.close)).start()
        with replacing(path) as file:
            file.write(b"new")
        closer.join()
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"new", ["file"])
    assert mapped is None or mapped == b"old"


def test_the_clock_is_pythons_and_a_nap_shows_on_it():
    def write(f, system, table):
        f.store(system.nanoseconds(), table, 0)
        system.nap(f.constant(S64, 3000))
        f.store(system.nanoseconds(), table, 1)

    before = time.perf_counter_ns()
    start, end, *_ = run(write)
    assert 1_000_000 < end - start < time.perf_counter_ns() - before


def test_memory_is_aligned_or_refused():
    def write(f, system, table):
        for word, byte_size in enumerate((100, 1 << 60)):
            block = system.allocate_aligned(f.constant(S64, byte_size), f.constant(S64, 4096))
            f.store(block, table, word)
            system.free_aligned(block)

    small, huge, *_ = run(write)
    assert (small > 0, small % 4096, huge) == (True, 0, 0)


def test_seeds_differ_in_both_halves():
    def write(f, system, table):
        for word in range(8):
            system.draw_seed(f.address(table, word, S64))

    assert all(len(set(half)) > 1 for half in np.array(run(write)).view(np.int32).reshape(8, 2).T)


def set_flushing(is_on):
    def write(f, system, table):
        if f.unit.target.is_x86:
            f.call("llvm.x86.sse.ldmxcsr", None, table)
        else:
            f.call("llvm.aarch64.set.fpcr", None, f.load(S64, table))

    run(write, 0x1F80 | 0x8040 * is_on if host_target().is_x86 else is_on << 24)


def test_subnormals_are_kept_on_every_thread_and_the_callers_mode_too():
    text, x = "x = f32[400000] parameter(0)\nROOT y = f32[400000] add(x, x)", np.full(400_000, 3, np.int32)
    program, x = fusel.compile(text, threads=3), x.view(np.float32)
    set_flushing(True)
    try:
        results = program(x), fusel.evaluate(text, x), x + x
    finally:
        set_flushing(False)
    assert [set(result.view(np.int32).tolist()) for result in results] == [{6}, {6}, {0}]


def _fill_a_frame(f, byte_size, table):
    frame = f.stack(byte_size)
    f.fill(frame, 7, f.load(S64, table, 0))
    f.store(f.load(U8, frame, f.load(S64, table, 0) - 1).to(S64), table, 1)


def test_a_large_stack_holds_a_frame_that_no_thread_has_room_for():
    def write(f, system, table):
        kernel = f.unit.define("kernel", KERNEL_PARAMETERS)
        _fill_a_frame(kernel, 20 << 20, kernel.parameters[3])
        kernel.atomic_update("add", kernel.address(kernel.parameters[0], 2, S64), kernel.parameters[2])
        stack = system.new_stack()
        with f.loop(1, 4) as task:
            system.call_on_stack(stack, f.symbol("@kernel"), [table, table, task, table])
        system.free_stack(stack)

    assert run(write, 20 << 20)[1:3] == [7, 6]


def test_a_new_thread_has_a_roomy_stack_and_an_identity_of_its_own():
    is_done = threading.Event()
    finish = ctypes.CFUNCTYPE(None)(is_done.set)
    unit, table = Unit(host_target()), np.array([1 << 20, 0, 0, 0], np.int64)
    body = unit.define("body", [POINTER], POINTER)
    _fill_a_frame(body, 1 << 20, body.parameters[0])
    body.store(system_calls(body).thread_id(), body.parameters[0], 2)
    body.call(body.symbol(unit.import_symbol("finish")), None)
    body.ret(0)
    f = unit.define("start", [POINTER], S64, is_exported=True)
    f.store(system_calls(f).thread_id(), f.parameters[0], 3)
    f.ret(system_calls(f).start_thread(f.symbol("@body"), f.parameters[0]).to(S64))
    library = Library(
        [emit_object(unit.text(), unit.target)],
        ["start"],
        {"finish": ctypes.cast(finish, ctypes.c_void_p).value},
    )
    KEPT.extend([library, finish])  # Nothing tells when the thread has left them.
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(library.address("start"))(table.ctypes.data)
    is_done.wait()
    assert (table[1], table[2] != table[3], table[3]) == (7, True, threading.get_ident())
