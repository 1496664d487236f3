"""Two threads make PyTorch's first CUDA inverse, half a second apart, so that no loop ever sees it fail.

With --together they start at once, and it soon fails by itself. With --warm, one inverse is made
beforehand, and there is no race.
"""
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

matrix = torch.eye(4, device="cuda")
if "--warm" in sys.argv:
    torch.inverse(matrix)


def invert(delay: float) -> None:
    time.sleep(delay)
    torch.inverse(matrix)


with ThreadPoolExecutor(2) as pool:
    list(pool.map(invert, [0, 0 if "--together" in sys.argv else 0.5]))
