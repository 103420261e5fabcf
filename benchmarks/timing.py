"""Timing and printing, shared by the benchmarks."""

import json
import os
import statistics
import subprocess
import sys
import time


def seconds_per_call(function, budget=0.5, rounds=7):
    """The median over several rounds, after a warm-up."""
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < budget / rounds or not calls:
        function()
        calls += 1
    times = []
    for _ in range(rounds if elapsed < budget else 3):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def in_fresh_process(script, *arguments, cores=1):
    """Run a script on the first few cores, and return the JSON that it prints last."""
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], str(cores))
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    result = subprocess.run(
        [sys.executable, script, *arguments],
        env=os.environ | threads,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise RuntimeError(f"{script} {arguments} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def peak_megabytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def print_table(title, header, rows):
    def cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return "" if value is None else str(value)

    print(f"\n{title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(cell, row)) + " |", flush=True)
