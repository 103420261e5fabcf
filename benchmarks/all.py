"""Run every benchmark, one after another, and print the tables as Markdown."""

from pathlib import Path

import science
import training
import whole_fit
from timing import start_process
from workloads import OTHER_SIZES

COMPILED = ("PyTorch", "jax.jit", "torch.compile", "mg.compile, llvm")

training.main()
training.main(libraries=COMPILED, cores=2)
training.main(tuple(OTHER_SIZES), ("minigrad", "mg.compile, NumPy", "PyTorch", "jax.jit", "mg.compile, llvm"))
for cores in (1, 2):
    for dtype in ("float32", "float64"):
        whole_fit.main(dtype, cores)
        science.main(dtype, cores)
for script in (
    "operations.py",
    "layers.py",
    "fitting.py",
    "features.py",
    "transforms.py",
    "ports.py",
    "growth.py",
    "cluster.py",
):
    process = start_process(Path(__file__).with_name(script), cores=2 if script == "cluster.py" else 1)
    print(process.communicate()[0], end="", flush=True)
    if process.returncode:
        raise SystemExit(f"{script} failed")
