import jax.numpy as jnp
import numpy as np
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


def test_a_product_of_one_term_is_a_sum_that_starts_at_zero():
    text = "x = bf16[17] parameter(0)  y = bf16[2] parameter(1)  ROOT z = f32[17,2] dot(x, y)"
    x, y = np.zeros(17, jnp.bfloat16), -np.ones(2, jnp.bfloat16)
    assert not np.signbit(Compiled(f"ENTRY e {{ {text} }}", x, y).check().run()).any()
