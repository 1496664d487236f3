"""Two processes compile the same Triton and CuPy kernels. The argument picks one of the two."""
import subprocess
import sys


def add_with_cupy() -> None:
    import cupy

    add_one = cupy.ElementwiseKernel("int32 x", "int32 y", "y = x + 1", "add_one")
    assert add_one(cupy.zeros(8, "int32")).tolist() == [1] * 8


def add_with_triton() -> None:
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def add_one(values):
        tl.store(values, tl.load(values) + 1)

    globals()["tl"] = tl  # Triton looks a kernel's names up among the globals.
    values = torch.tensor([0], device="cuda")
    add_one[(1,)](values)
    assert values.item() == 1


if sys.argv[2:] == ["worker"]:
    {"cupy": add_with_cupy, "triton": add_with_triton}[sys.argv[1]]()
else:
    workers = [subprocess.Popen([sys.executable, __file__, sys.argv[1], "worker"]) for _ in range(2)]
    sys.exit(max(abs(worker.wait()) for worker in workers))
