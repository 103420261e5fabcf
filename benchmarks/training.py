"""Whole training steps beside the peers. Each library and workload gets a process of its own."""

import argparse
import json
import math
import time

from steps import STEPS, chain
from timing import in_fresh_process, peak_megabytes, print_table, seconds_per_call
from workloads import CHAIN_OPS, OTHER_SIZES, WORKLOADS

RATIOS = {
    "PyTorch / minigrad": (["PyTorch"], "minigrad"),
    "minigrad / mg.compile, NumPy": (["minigrad"], "mg.compile, NumPy"),
    "quickest peer / mg.compile, numba": (["PyTorch", "jax.jit", "torch.compile"], "mg.compile, numba"),
}


def measure(library, name):
    step = chain(library) if name == "chain" else STEPS[library]((WORKLOADS | OTHER_SIZES)[name])
    if step is None:
        return None
    start = time.perf_counter()
    step()
    first = time.perf_counter() - start
    loss = [step().item() for _ in range(5)][-1]
    per_call = seconds_per_call(step, budget=1.5) / (CHAIN_OPS if name == "chain" else 1)
    return {"µs per step": per_call * 1e6, "First call, s": first, "Peak memory, MB": peak_megabytes(), "loss": loss}


def main(names=(*WORKLOADS, "chain"), libraries=tuple(STEPS), cores=1):
    results = {library: {} for library in libraries}
    for name in names:
        for library in libraries:
            if result := in_fresh_process(__file__, "--measure", library, name, cores=cores):
                results[library][name] = result
        losses = {library: runs[name]["loss"] for library, runs in results.items() if name in runs}
        if not all(math.isclose(loss, min(losses.values()), rel_tol=2e-3) for loss in losses.values()):
            raise SystemExit(f"The libraries disagree on {name} after six steps: {losses}")

    def figure(library, name, what="µs per step"):
        return results.get(library, {}).get(name, {}).get(what)

    def ratio(peers, ours, name):
        times = [figure(peer, name) for peer in peers if figure(peer, name)]
        return min(times) / figure(ours, name) if times and figure(ours, name) else None

    for what in ("µs per step", "First call, s", "Peak memory, MB"):
        rows = [[library, *(figure(library, name, what) for name in names)] for library in libraries]
        if what == "µs per step":
            rows += [[f"**{title}**", *(ratio(*pair, name) for name in names)] for title, pair in RATIOS.items()]
        print_table(f"{what} on {cores} core(s)", ["", *names], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", default=[*WORKLOADS, "chain"], choices=[*WORKLOADS, "chain", *OTHER_SIZES]
    )
    parser.add_argument("--libraries", nargs="+", default=list(STEPS), choices=list(STEPS))
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*options.measure)))
    else:
        main(options.workloads, options.libraries, options.cores)
