"""The two Dask examples on a real cluster over loopback give one process's results, even if a worker is lost."""

import importlib
import os
import time
from pathlib import Path

import joblib
import pytest
from dask.distributed import Client, LocalCluster, get_worker
from numpy.testing import assert_allclose

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore::ResourceWarning")]

ANY_PORT = {"dashboard_address": "127.0.0.1:0"}  # Even with no dashboard, Dask warns if its usual port is taken.


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module


@pytest.fixture(params=["processes", "threads"])
def client(request, example):
    options = {"processes": request.param == "processes", "protocol": "tcp://", "host": "127.0.0.1"}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, dashboard_address=None, scheduler_kwargs=ANY_PORT, **options
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def lose_this_worker(parent):
    """A process dies at once. A thread cannot be killed, so its worker drops out with all that it holds."""
    if os.getpid() != parent:
        os._exit(1)
    worker = get_worker()
    worker.loop.add_callback(worker.close, executor_wait=False)
    time.sleep(1)


def only_the_first_time(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def kernels_built():
    machine = pytest.importorskip("minigrad.compiler.native.machine", exc_type=ImportError)
    return machine._machine_code.cache_info().misses


def test_a_search(client, example):
    search, before = example("dask_search"), client.run(kernels_built)
    with joblib.parallel_config("dask", n_jobs=-1):
        scores = search.search(epochs=50)
    workers_per_process = 1 if client.cluster.processes else 2
    assert all(count - before[worker] <= workers_per_process for worker, count in client.run(kernels_built).items())
    assert scores == search.search(epochs=50) and min(scores) > 0.85 and kernels_built()


def test_a_search_that_loses_a_worker(client, example, tmp_path):
    search, parent = example("dask_search"), os.getpid()

    def score(settings, epochs):
        if settings == search.SETTINGS[4] and only_the_first_time(tmp_path / "lost"):
            lose_this_worker(parent)
        return search.score(settings, epochs)

    with joblib.parallel_config("dask", n_jobs=-1):
        scores = search.search(10, score)
    assert (tmp_path / "lost").exists() and scores == search.search(10)


@pytest.mark.parametrize("loses_a_worker", [False, True])
def test_a_gradient_over_shards(client, example, tmp_path, loses_a_worker):
    shards, parent = example("dask_shards"), os.getpid()
    gradient, data = shards.compiled_gradient(), [shards.load_shard(number, 3000) for number in range(4)]
    expected = shards.solve(lambda weights: [gradient(weights, *each) for each in data])
    results_at, steps = shards.on_cluster(client, rows=3000), []

    def after_a_step(weights):
        steps.append(weights)
        if loses_a_worker and len(steps) == 2:
            client.submit(lambda: only_the_first_time(tmp_path / "lost") and lose_this_worker(parent)).result()

    found = shards.solve(results_at, after_a_step)
    assert_allclose(found.x, expected.x, rtol=1e-10)
    assert found.nfev == expected.nfev > 4 and (tmp_path / "lost").exists() == loses_a_worker

    def traces(dask_worker):
        return [value.traces for value in dask_worker.data.values() if hasattr(value, "traces")]

    counts = [count for each in client.run(traces).values() for count in each]
    assert counts and max(counts) == 1
