import contextlib
import io
import json
import os
import subprocess
import sys
import threading
import time
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import minigrad as mg
from minigrad import nn, optim
from minigrad.errors import CheckpointError

FIXTURE = Path(__file__).parents[1] / "data" / "version1.npz"
STATE = {
    "model": {"0.weight": np.arange(6, dtype="f").reshape(2, 3)},
    "epoch": 3,
    7: [0.5, None, True, ("δ", np.float32(2))],
}


def described(value):
    """Equal only for the same types and the same bits."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return [(key, described(item)) for key, item in value.items()]
    return (type(value), [*map(described, value)]) if isinstance(value, list | tuple) else repr(value)


def test_a_version_1_file_opens():
    assert described(mg.load(FIXTURE)) == described(STATE)


arrays = hnp.arrays(hnp.floating_dtypes() | hnp.integer_dtypes(), hnp.array_shapes(min_dims=0, min_side=0)).map(
    np.transpose
)
states = st.recursive(
    arrays | st.integers() | st.floats() | st.text() | st.booleans() | st.none(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)


@given(states)
def test_what_is_saved_comes_back_from_exactly_that_path(tmp_path, state):
    mg.save(state, tmp_path / "state.ckpt")
    assert described(mg.load(tmp_path / "state.ckpt")) == described(state) and os.listdir(tmp_path) == ["state.ckpt"]


def test_a_save_keeps_the_permissions(tmp_path):
    mg.save(1, tmp_path / "state")
    (tmp_path / "state").chmod(0o600)
    mode = (tmp_path / "state").stat().st_mode
    mg.save(2, tmp_path / "state")
    assert (tmp_path / "state").stat().st_mode == mode


def test_a_save_goes_through_a_link(tmp_path):
    mg.save(1, tmp_path / "real")
    with contextlib.suppress(OSError):
        (tmp_path / "link").symlink_to("real")
    if not (tmp_path / "link").is_symlink():
        pytest.skip("This account cannot make links.")
    mg.save(2, tmp_path / "link")
    assert mg.load(tmp_path / "real") == 2


def test_a_save_waits_for_a_program_that_has_the_file_open(tmp_path):
    """Only Windows refuses to replace it meanwhile."""
    mg.save(1, tmp_path / "state")
    with open(tmp_path / "state", "rb") as reader:
        threading.Timer(0.1, reader.close).start()
        mg.save(2, tmp_path / "state")
    assert mg.load(tmp_path / "state") == 2


@pytest.mark.parametrize("refusals", [3, 100])
def test_a_refused_save_is_tried_again_for_a_few_seconds(tmp_path, monkeypatch, refusals):
    mg.save(1, tmp_path / "state")
    pauses, replace = [], os.replace

    def refusing(*paths):
        if len(pauses) < refusals:
            raise PermissionError(13, "Access is denied")
        replace(*paths)

    monkeypatch.setattr(os, "replace", refusing)
    monkeypatch.setattr(time, "sleep", pauses.append)
    with contextlib.nullcontext() if refusals == 3 else pytest.raises(PermissionError, match="denied.*state"):
        mg.save(2, tmp_path / "state")
    assert mg.load(tmp_path / "state") == 1 + (refusals == 3) and os.listdir(tmp_path) == ["state"] and sum(pauses) < 10


def test_a_failed_save_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    path = tmp_path / "state"
    mg.save(1, path)
    with pytest.raises(CheckpointError, match=r"state\['model'\].*state_dict"):
        mg.save({"model": nn.Linear(1, 1)}, path)
    monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
    with pytest.raises(OSError, match="No space.*state"):
        mg.save(2, path)
    assert mg.load(path) == 1 and os.listdir(tmp_path) == ["state"]


def test_a_kill_part_way_leaves_the_old_file(tmp_path):
    mg.save(1, tmp_path / "state")
    script = "import os, numpy, minigrad\nnumpy.savez = lambda f, **_: (f.write(b'PK'), f.flush(), os._exit(9))\n"
    assert subprocess.run([sys.executable, "-c", script + "minigrad.save(2, 'state')"], cwd=tmp_path).returncode == 9
    assert mg.load(tmp_path / "state") == 1


def test_damage_anywhere_is_an_error_or_harmless(tmp_path):
    whole, path = FIXTURE.read_bytes(), tmp_path / "hurt.npz"
    flipped = [whole[:i] + bytes([whole[i] ^ 0x14]) + whole[i + 1 :] for i in range(len(whole))]
    for content in flipped + [whole[:i] for i in range(0, len(whole), 50)]:
        path.write_bytes(content)
        try:
            assert described(mg.load(path)) == described(STATE)
        except CheckpointError as error:
            assert "hurt.npz" in str(error)


def archive(path, version=1, **members):
    index = json.dumps({"version": version, "state": {"list": [{"array": name} for name in members]}})
    np.savez(path, minigrad=np.frombuffer(index.encode(), np.uint8), **members)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: path.write_text("a,b"), "not a checkpoint"),
        (lambda path: np.savez(path, a=[1]), "np.load"),
        (lambda path: archive(path, version=2), "version 2"),
        (lambda path: archive(path, a=np.array([print])), "pickled"),
        (lambda path: archive(path, a=np.zeros(2000)), "over the limit"),
    ],
)
def test_a_foreign_newer_or_oversized_file_is_refused_by_name(tmp_path, write, words):
    write(tmp_path / "odd.npz")
    with pytest.raises(CheckpointError, match=f"odd.npz.*{words}"):
        mg.load(tmp_path / "odd.npz", max_bytes=10_000)


def test_a_header_that_lies_takes_no_memory(tmp_path):
    archive(tmp_path / "a.npz", a=np.zeros(1))
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**8,)})
    with zipfile.ZipFile(tmp_path / "a.npz") as source, zipfile.ZipFile(tmp_path / "b.npz", "w") as target:
        target.writestr("minigrad.npy", source.read("minigrad.npy"))
        target.writestr("a.npy", header.getvalue())
    tracemalloc.start()
    with pytest.raises(CheckpointError, match="declares 800,000,000 bytes"):
        mg.load(tmp_path / "b.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


@pytest.mark.parametrize("kind", [optim.Adam, optim.RMSprop, lambda p: optim.SGD(p, momentum=0.9)])
def test_training_resumed_from_saved_state_is_bit_identical(tmp_path, kind):
    def fresh():
        model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
        optimizer = kind(model.parameters())
        return model, optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)

    def train(model, optimizer, schedule):
        for _ in range(4):
            optimizer.zero_grad()
            (model(np.eye(3)) ** 3).sum().backward()
            optimizer.step()
            schedule.step()
        return [part.state_dict() for part in (model, optimizer, schedule)]

    first, second = fresh(), fresh()
    mg.save(train(*first), tmp_path / "state")
    for part, state in zip(second, mg.load(tmp_path / "state")):
        part.load_state_dict(state)
    assert described(train(*second)) == described(train(*first))


def test_transposed_weights_survive_safetensors():
    safetensors = pytest.importorskip("safetensors.numpy")
    module = nn.Module()
    module.w = nn.Parameter(np.arange(6.0).reshape(2, 3).T)
    assert safetensors.load(safetensors.save(module.state_dict()))["w"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_the_next_save_clears_what_a_killed_one_left(tmp_path):
    script = "import os, numpy, minigrad\nnumpy.savez = lambda *_, **__: os._exit(9)\nminigrad.save(2, 'state')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path)
    mg.save(1, tmp_path / "other")
    assert len(os.listdir(tmp_path)) == 2
    mg.save(1, tmp_path / "state")
    assert sorted(os.listdir(tmp_path)) == ["other", "state"]


def test_a_read_only_file_and_a_dtype_that_would_not_come_back_are_refused(tmp_path):
    mg.save(1, tmp_path / "state")
    with pytest.raises(CheckpointError, match=r"state\['w'\].*bfloat16"):
        mg.save({"w": np.ones(2, ml_dtypes.bfloat16)}, tmp_path / "state")
    (tmp_path / "state").chmod(0o444)
    with pytest.raises(CheckpointError, match="read-only"):
        mg.save(2, tmp_path / "state")
    assert mg.load(tmp_path / "state") == 1
