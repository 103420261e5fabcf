"""Timing and printing, shared by the benchmarks."""

import json
import os
import subprocess
import sys
import time
import tracemalloc
from functools import partial


def seconds_per_call(function, duration=0.05):
    """The mean over one round of calls."""
    calls, batch, start = 0, 1, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < duration or not calls:
        for _ in range(batch):
            function()
        calls += batch
        batch = 1 + calls // 4
    return elapsed / calls


def side_by_side(timers, rounds=15):
    """The quickest round of each timer. They take turns, so that a busy spell on the machine slows all alike."""
    times = [[timer() for timer in timers.values()] for _ in range(rounds)]
    return dict(zip(timers, map(min, zip(*times))))


def timed_pairs(pairs):
    """From {(what, peer): (ours, theirs)} to (what, peer, our seconds, their seconds), after a warm-up."""
    for names, pair in pairs.items():
        for function in pair * 2:
            function()
        yield *names, *side_by_side({i: partial(seconds_per_call, f, 0.03) for i, f in enumerate(pair)}, 5).values()


def seconds_and_megabytes(job):
    seconds = min(seconds_per_call(job, 0.005) for _ in range(4))
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def start_process(script, *arguments, cores=1):
    """Run a script on the first few cores, with pipes to talk through."""
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], str(cores))
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    return subprocess.Popen(
        [sys.executable, script, *arguments],
        env=os.environ | threads,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def ask(process):
    """Prompt a process, and return the line of JSON that it answers with."""
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def report_ready():
    """In a process that has finished importing. It then waits for its turn."""
    input()
    answer("ready")
    input()


def answer(value):
    print(json.dumps(value), flush=True)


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
