"""Whole training steps beside the peers. Each library and workload gets a process of its own."""

import argparse
import math
import os
import sys
import time
from functools import partial

from steps import STEPS, chain
from timing import answer, ask, peak_megabytes, print_table, report_ready, seconds_per_call, side_by_side, start_process
from workloads import CHAIN_OPS, OTHER_SIZES, WORKLOADS

RATIOS = {
    "PyTorch / minigrad": (["PyTorch"], "minigrad"),
    "minigrad / mg.compile, NumPy": (["minigrad"], "mg.compile, NumPy"),
    "quickest peer / mg.compile, llvm": (["PyTorch", "jax.jit", "torch.compile"], "mg.compile, llvm"),
}


def serve(library, name):
    """Report the first steps, then time one round whenever asked."""
    report_ready()
    step = chain(library) if name == "chain" else STEPS[library]((WORKLOADS | OTHER_SIZES)[name])
    if step is None:
        return answer(None)
    start = time.perf_counter()
    step()
    first = time.perf_counter() - start
    loss = [step().item() for _ in range(5)][-1]
    answer({"First call, s": first, "Peak memory, MB": peak_megabytes(), "loss": loss})
    for _ in sys.stdin:
        seconds = seconds_per_call(step, 0.1)
        time.sleep(0.12 if len(os.sched_getaffinity(0)) > 1 else 0)  # Let idle worker threads stop spinning.
        answer(seconds * 1e6 / (CHAIN_OPS if name == "chain" else 1))


def measure(name, libraries, cores):
    processes = {library: start_process(__file__, "--serve", library, name, cores=cores) for library in libraries}
    list(map(ask, processes.values()))  # Once all are ready, no start-up can overlap a first call.
    results = {library: result for library, process in processes.items() if (result := ask(process))}
    losses = {library: result["loss"] for library, result in results.items()}
    if not all(math.isclose(loss, min(losses.values()), rel_tol=2e-3) for loss in losses.values()):
        raise SystemExit(f"The libraries disagree on {name} after six steps: {losses}")
    for library, microseconds in side_by_side({each: partial(ask, processes[each]) for each in results}).items():
        results[library]["µs per step"] = microseconds
    for process in processes.values():
        process.communicate()
    return results


def main(names=(*WORKLOADS, "chain"), libraries=tuple(STEPS), cores=1):
    results = {name: measure(name, libraries, cores) for name in names}

    def figure(library, name, what="µs per step"):
        return results[name].get(library, {}).get(what)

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
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(*options.serve)
    else:
        main(options.workloads, options.libraries, options.cores)
