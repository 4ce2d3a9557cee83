"""A forked child can compile, wherever another thread was at the fork."""

import subprocess
import sys
from textwrap import dedent

import pytest
from support.systems import needs_posix

FORKING = """
import os, signal, threading, fusel
is_inside, is_forking, is_forked = (threading.Event() for _ in range(3))
def stall(until=is_forking):
    if not is_inside.is_set():
        is_inside.set()
        until.wait()
{stay}
os.register_at_fork(before=is_forking.set, after_in_parent=is_forked.set)
threading.Thread(target=stay).start()
is_inside.wait()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int(fusel.compile("x = s32[] parameter(0)")(7)))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
FREEING_CODE = """
    from fusel.native.turns import LLVM_LOCK
    fusel.compile("x = f32[] parameter(0)")
    def stay():
        with LLVM_LOCK:
            stall()
"""
COMPILING = """
    from fusel.native import emission
    functions = emission._functions()
    functions.emit = lambda *arguments, emit=functions.emit: stall() or emit(*arguments)
    def stay():
        fusel.compile("x = f32[] parameter(0)")
"""
IN_LLVMLITE = """
    from llvmlite import binding
    fusel.compile("x = f32[] parameter(0)")
    def stay():
        binding.ffi.register_lock_callback(stall, lambda: None)
        binding.get_host_cpu_name()
"""
IMPORTING = """
    import sys
    def stall_in_module(event, arguments):
        if event == "exec" and arguments[0].co_filename.endswith("compilation.py"):
            stall(until=is_forked)
    sys.addaudithook(stall_in_module)
    def stay():
        fusel.compile("x = f32[] parameter(0)")
"""
IN_A_CACHED_PROPERTY = """
    from fusel.compiler.compilation import Compilation
    thunks = Compilation.thunks
    thunks.func = lambda self, emit=thunks.func: stall(until=is_forked) or emit(self)
    def stay():
        fusel.compile("x = f32[] parameter(0)")
"""
PLACES = {
    "freeing code": FREEING_CODE,
    "compiling": COMPILING,
    "in llvmlite": IN_LLVMLITE,
    "importing": IMPORTING,
    "in a cached property": IN_A_CACHED_PROPERTY,
}


@needs_posix
@pytest.mark.parametrize("place", PLACES)
def test_a_child_can_compile_wherever_another_thread_was_at_the_fork(place):
    code = FORKING.format(stay=dedent(PLACES[place]))
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "7\n"
