"""Three threads make their first products in JAX."""
import os
from concurrent.futures import ThreadPoolExecutor

# Otherwise each process takes most of the GPU's memory, and no two trials can run at once.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax.numpy as jnp


def multiply(size: int) -> None:
    matrix = jnp.ones((size, size))
    assert float((matrix @ matrix)[0, 0]) == size


with ThreadPoolExecutor(3) as pool:
    list(pool.map(multiply, [8, 8, 8]))
