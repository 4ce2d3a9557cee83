"""One mesh over the ranks of an MPI job.

FUSEL_JAX=1 UCX_TLS=self,sm mpiexec.gforker -n 2 python examples/two_processes.py
"""

import os
import sys

import jax
import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
coordinator = os.environ.get("COORDINATOR", "127.0.0.1:29500")
jax.distributed.initialize(
    coordinator, world.size, world.rank, [0], "deactivate", coordinator_bind_address=coordinator
)
mesh = jax.make_mesh((jax.device_count(),), ("rank",))


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=jax.P("rank"), out_specs=jax.P("rank"))
def normalise(x):
    return x / jax.lax.psum(x.sum(), "rank")


own = np.float32([1, 2]) + 2 * world.rank
shares = normalise(jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("rank")), own))
largest = jax.pmap(lambda x: jax.lax.pmax(x.max(), "rank"), "rank")(own[None])
own_shares = np.asarray(shares.addressable_data(0)).round(2)
sys.stdout.write(f"rank {world.rank} has {own_shares} of the sum; the largest is {np.asarray(largest)[0]}\n")
