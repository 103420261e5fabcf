"""Scientists' jobs, compiled, beside `jax.jit` on the same source."""

import argparse
import re
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
from jobs import JOBS
from timing import answer, ask, print_table, report_ready, seconds_per_call, side_by_side, start_process


def library(name):
    """Everything is imported here, so that a first call pays for no import."""
    if name == "minigrad":
        from scipy.special import erf, expit, gammaln

        import minigrad as mg
        from minigrad import tree
        from minigrad.scipy import linalg, stats
        from minigrad.scipy.special import logsumexp

        mg.compile(abs, backend="llvm")
        special = SimpleNamespace(logsumexp=logsumexp, expit=expit, erf=erf, gammaln=gammaln)
        shared = {each: getattr(mg, each) for each in ("grad", "vmap", "hessian", "jacobian", "scan", "compile")}
        shared |= {"linalg": linalg, "stats": stats, "special": special}
        return SimpleNamespace(**shared, xp=np, put=lambda x: x, wait=lambda x: x, map=tree.mapped, leaves=tree.leaves)
    import jax
    from jax.scipy import linalg, special, stats

    jax.config.update("jax_enable_x64", True)
    shared = {each: getattr(jax, each) for each in ("grad", "vmap", "hessian", "jacobian")} | {
        "linalg": linalg,
        "stats": stats,
        "special": special,
    }
    shared |= {"scan": jax.lax.scan, "compile": jax.jit, "map": jax.tree.map, "leaves": jax.tree.leaves}
    return SimpleNamespace(**shared, xp=jax.numpy, put=jax.device_put, wait=jax.block_until_ready)


def serve(name, job, dtype):
    lib = library(name)
    function, arguments = JOBS[job](lib, np.random.default_rng(0))
    arguments = lib.put(lib.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, arguments))
    compiled = lib.compile(function)
    report_ready()
    start = time.perf_counter()
    result = lib.wait(compiled(*arguments))
    first = time.perf_counter() - start
    answer({"first": first, "sizes": [float(np.linalg.norm(np.ravel(each))) for each in lib.leaves(result)]})
    for _ in sys.stdin:
        answer(seconds_per_call(lambda: lib.wait(compiled(*arguments))))


def row(job, dtype, cores):
    processes = [start_process(__file__, "--serve", name, job, dtype, cores=cores) for name in ("minigrad", "jax")]
    list(map(ask, processes))  # Once all are ready, no import can overlap a first call.
    ours, theirs = map(ask, processes)
    np.testing.assert_allclose(sorted(ours["sizes"]), sorted(theirs["sizes"]), 1e-3 if dtype == "float32" else 1e-9)
    times = side_by_side({i: partial(ask, process) for i, process in enumerate(processes)}, 7)
    for process in processes:
        process.communicate()
    return [job, times[0] * 1e6, times[1] * 1e6, times[1] / times[0], ours["first"], theirs["first"]]


def main(dtype="float64", cores=1, matching=""):
    header = ["", "Ours, µs", "JAX, µs", "JAX / ours", "Our first call, s", "JAX's first call, s"]
    rows = [row(job, dtype, cores) for job in JOBS if re.search(matching, job)]
    print_table(f"Scientists' jobs, {dtype}, on {cores} core(s)", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float64", choices=["float32", "float64"])
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--matching", default="", help="only the jobs whose names match this pattern")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(*options.serve)
    else:
        main(options.dtype, options.cores, options.matching)
