"""The two Dask examples on one worker and on two. Each worker is a process with one thread."""

import importlib
import sys
import time
from pathlib import Path

import joblib
from dask.distributed import Client
from timing import print_table


def seconds(workers):
    """The quickest of three runs, so that the workers have imported and compiled."""
    search, shards = map(importlib.import_module, ("dask_search", "dask_shards"))
    with Client(n_workers=workers, threads_per_worker=1, dashboard_address=None) as client:
        results_at = shards.on_cluster(client, rows=1_000_000)
        times = []
        for job in [search.search, lambda: shards.solve(results_at)] * 3:
            start = time.perf_counter()
            with joblib.parallel_config("dask", n_jobs=-1):
                job()
            times.append(time.perf_counter() - start)
    return min(times[::2]), min(times[1::2])


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    names = ["A search over 9 settings", "L-BFGS over 4 shards of a million rows"]
    rows = [[name, one, two, one / two] for name, one, two in zip(names, seconds(1), seconds(2))]
    print_table("On a cluster", ["", "One worker, s", "Two workers, s", "Gain"], rows)
