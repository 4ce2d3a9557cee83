"""Starts the ranks of an MPI job on this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Unlike the default launcher, this one opens no network port.
LAUNCHER = shutil.which("mpiexec.gforker", path=Path(sys.executable).parent)
needs_mpi = pytest.mark.skipif(LAUNCHER is None, reason="the mpich wheel is not installed")


def launch(ranks, *arguments, cwd=None, **environment):
    command = [LAUNCHER, "-n", str(ranks), sys.executable, *arguments]
    environment = {**os.environ, "UCX_TLS": "self,sm", **environment}
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=120)
