"""Two threads make their first sums in CuPy."""
from concurrent.futures import ThreadPoolExecutor

import cupy


def add(count: int) -> None:
    assert int(cupy.arange(count).sum()) == count * (count - 1) // 2


with ThreadPoolExecutor(2) as pool:
    list(pool.map(add, [100, 200]))
