import jax.numpy as jnp
import pytest
from support.compiled import Compiled, whole


@pytest.mark.parametrize(
    ("spec", "x", "y", "is_written_out"),
    [
        ("abcd,xcydz->xaybz", (2, 2, 2, 2), (3, 2, 5, 2, 9), True),
        ("ikb,bjk->bij", (7, 3, 20), (20, 2, 3), True),
        ("ik,kj->ij", (20, 5), (5, 3), False),
        ("ik,kj->ij", (20, 3), (3, 5), False),
    ],
)
def test_a_tiny_product_fuses_like_elementwise_work(spec, x, y, is_written_out):
    kernels = Compiled(lambda x, y: jnp.einsum(spec, x, y) + 1, whole(*x), whole(*y)).check().kernels
    assert any(kernel.is_matrix_product for kernel in kernels) != is_written_out
