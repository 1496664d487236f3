"""Three threads start PyTorch's GPU libraries: one makes a convolution, one a product and one an FFT."""
from concurrent.futures import ThreadPoolExecutor

import torch


def ones(*shape: int) -> torch.Tensor:
    return torch.ones(shape, device="cuda")


def convolve() -> None:
    assert torch.conv2d(ones(1, 1, 8, 8), ones(1, 1, 3, 3))[0, 0, 0, 0] == 9


def multiply() -> None:
    assert (ones(8, 8) @ ones(8, 8))[0, 0] == 8


def transform() -> None:
    assert torch.fft.fft(ones(8))[0] == 8


with ThreadPoolExecutor(3) as pool:
    for task in [pool.submit(work) for work in (convolve, multiply, transform)]:
        task.result()
