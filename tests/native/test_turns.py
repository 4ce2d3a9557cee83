"""A fork waits for whoever is inside LLVM."""

import subprocess
import sys
from textwrap import dedent

import pytest
from support.systems import needs_posix

FORKING = """
import os, signal, threading, fusel
is_inside, is_forking = threading.Event(), threading.Event()
def stall():
    is_inside.set()
    is_forking.wait()
{stay_in_llvm}
os.register_at_fork(before=is_forking.set)
threading.Thread(target=stay_in_llvm).start()
is_inside.wait()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int(fusel.compile("x = s32[] parameter(0)")(7)))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
FREEING_CODE = """
    from fusel.native.turns import LLVM_LOCK
    fusel.compile("x = f32[] parameter(0)")
    def stay_in_llvm():
        with LLVM_LOCK:
            stall()
"""
COMPILING = """
    from fusel.native import emission
    functions = emission._functions()
    functions.emit = lambda *arguments, emit=functions.emit: stall() or emit(*arguments)
    def stay_in_llvm():
        fusel.compile("x = f32[] parameter(0)")
"""


@needs_posix
@pytest.mark.parametrize("staying", [FREEING_CODE, COMPILING], ids=["freeing code", "compiling"])
def test_a_child_can_compile_though_another_thread_was_in_llvm_at_the_fork(staying):
    code = FORKING.format(stay_in_llvm=dedent(staying))
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "7\n"
