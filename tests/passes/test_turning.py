"""Arrays that are transposed once, before a loop, and the near misses that are not."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.compiled import Compiled, whole

from fusel.hlo import ops


def states(compiled):
    """The dims of all that any loop carries."""
    computations = compiled.compilation.optimized.computations()
    loops = [x for each in computations for x in each.instructions if x.op is ops.WHILE]
    return [{leaf.dims for leaf in loop.shape.leaves} for loop in loops]


def regress(x, w, trips):
    step = lambda _, w: ((x @ w % 3) @ x) % 3  # noqa: E731
    return lax.fori_loop(0, trips, lambda i, w: lax.fori_loop(0, trips + i, step, w) + 1, w)


@pytest.mark.parametrize(("dims", "is_turned"), [((200, 20), True), ((200, 5), True), ((200, 200), False)])
def test_a_matrix_with_short_rows_is_turned_outside_all_loops(dims, is_turned):
    compiled = Compiled(regress, whole(*dims), whole(dims[1]), jnp.int32(2)).check()
    assert [(dims[::-1] in state and len(set(dims)) > 1) for state in states(compiled)] == [is_turned] * 2


def project(basis, v):
    return (v - basis @ (jnp.tensordot(v, basis, v.ndim) % 3)) % 5


def arnoldi(k, basis):
    return basis.at[..., k + 1].set(project(basis, jnp.roll(basis[..., k], 1)))


def projects_in_a_loop(k, basis):
    return basis.at[..., k + 1].set(lax.fori_loop(0, k % 3, lambda _, v: project(basis, v), basis[..., k]))


def updates_in_a_loop(k, basis):
    return arnoldi(k, lax.fori_loop(0, k % 3, lambda j, basis: basis.at[..., j].add(1), basis))


def multiplies_by_itself(k, basis):
    gram = jnp.tensordot(basis, basis, ((0, 1), (0, 1)))
    return basis.at[..., k].add(gram[k, 1] % 3)


def reads_a_row(k, basis):
    return arnoldi(k, basis.at[k].add(1))


def changes_all(k, basis):
    return arnoldi(k, basis) + 1


def keeps_the_last_axis_free(k, basis):
    return basis.at[..., k].add(jnp.tensordot(basis[:, 0, k], basis, 1)[:, k] % 3)


def only_updates(k, basis):
    return basis.at[..., k + 1].set(basis[..., k] + 1)


@pytest.mark.parametrize(
    ("step", "trips", "is_turned"),
    [
        *(
            (step, 10, True)
            for step in (arnoldi, projects_in_a_loop, updates_in_a_loop, multiplies_by_itself)
        ),
        *((step, 10, False) for step in (reads_a_row, changes_all, keeps_the_last_axis_free)),
        (only_updates, 12, True),
        (only_updates, 9, False),
    ],
)
def test_columns_of_a_state_are_stored_as_rows(step, trips, is_turned):
    def run(first):
        return lax.fori_loop(0, trips, step, jnp.pad(first[..., None], ((0, 0), (0, 0), (0, 89))))

    compiled = Compiled(run, whole(14, 13)).check()
    assert {(90, 14, 13) in state for state in states(compiled)} == {is_turned}


def test_short_columns_stay_beside_a_product_along_long_rows():
    assert (70, 90) in states(Compiled(lambda x: lax.fori_loop(0, 10, arnoldi, x), whole(70, 90)).check())[0]


def test_a_batch_of_bases_is_turned_beside_a_state_that_the_condition_reads():
    def run(basis, other):
        goes_on = lambda s: (s[0] < 11) & (s[2].sum() < 1e6)  # noqa: E731
        step = jax.vmap(arnoldi, (None, 0))
        return lax.while_loop(
            goes_on, lambda s: (s[0] + 1, step(s[0], s[1]), step(s[0], s[2])), (0, basis, other)
        )

    (state,) = states(Compiled(run, whole(3, 120, 12), whole(3, 121, 12)).check())
    assert {(12, 3, 120), (3, 121, 12)} <= state
