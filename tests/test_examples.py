import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.stats import norm, zscore
from sklearn.datasets import load_breast_cancer

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        plt.close("all")
        return capsys.readouterr().out

    return run


def numbers(pattern, text):
    return [float(each) for each in re.findall(pattern, text)]


def test_line_fit(run, tmp_path):
    slopes = numbers(r"\+ (\S+) x", run("line_fit.py", "--epochs", "40", "--lr", "0.002"))
    assert slopes[0] == pytest.approx(slopes[1], abs=0.3) and slopes[2] == slopes[3]
    assert len(list(tmp_path.glob("figures/*.png"))) == 4


@pytest.mark.sweep
def test_neuron(run):
    out = run("neuron.py", "--epochs", "1000", "--lr", "1")
    assert (
        "0.00274554" in out
        and numbers(r"accuracy: (\S+)%", out)[0] >= 95
        and numbers(r"weights: (\S+)", out)[0] < 1e-12
    )


@pytest.mark.sweep
def test_custom_layer(run):
    assert "sign flipped" in run("custom_layer.py")


def test_curve_fit(run):
    out = run("curve_fit.py")
    assert numbers(r"(\S+) ±", out) == pytest.approx(numbers(r"true: (\S+)\)", out), abs=0.02)


def test_pinn(run):
    assert numbers(r"2π\]: (\S+)", run("pinn.py"))[0] < 1e-2


@pytest.mark.sweep
def test_digits(run):
    mlp, cnn = numbers(r"accuracy: (\S+)%", run("digits.py"))
    assert min(mlp, cnn) >= 97


@pytest.mark.sweep
def test_transformer(run, tmp_path):
    (tmp_path / "text").write_text("the δ rule goes downhill. " * 9, encoding="utf-8")
    assert run("transformer.py", "text", "--steps", "80").count("the δ rule goes downhill.") > 5


@pytest.mark.sweep
@pytest.mark.parametrize(
    "arguments", [["neuron.py", "--epochs", "1"], ["neuron.py", "--help"], ["pinn.py", "--epochs", "1"]]
)
def test_greek_letters_do_not_crash_an_example_whose_output_cannot_show_them(arguments, tmp_path):
    command, environment = [sys.executable, EXAMPLES / arguments[0], *arguments[1:]], {"PYTHONIOENCODING": "cp1252"}
    subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, check=True)


def test_ode_fit(run):
    out = run("ode_fit.py")
    assert numbers(r"fitted ([\d.]+)", out) == pytest.approx([1.1, 0.6, 0.4, 0.9], abs=0.03)


@pytest.mark.sweep
def test_gaussian_process(run):
    out = run("gaussian_process.py")
    assert numbers(r"R²: (\S+)", out)[0] > 0.45 and 90 <= numbers(r"interval: (\d+)%", out)[0] <= 99


def test_laplace_agrees_with_the_probits_information_in_closed_form(run):
    out, data = run("laplace.py"), load_breast_cancer()
    weights, x = np.array(numbers(r"(\S+) ±", out)), np.column_stack([np.ones(569), zscore(data.data[:, [0, 1, 4, 8]])])
    signs = 1 - 2 * data.target
    z = signs * (x @ weights)
    ratio = norm.pdf(z) / norm.cdf(z)
    information = x.T * (ratio * (ratio + z)) @ x + np.eye(5) / 25
    assert np.linalg.solve(information, (signs * ratio) @ x - weights / 25) == pytest.approx(0, abs=1e-4)
    assert numbers(r"± (\S+)", out) == pytest.approx(np.diag(np.linalg.inv(information)) ** 0.5, abs=1e-4)


NOTEBOOKS = pytest.mark.parametrize("name", ["line", "neuron", "backpropagation"])


@NOTEBOOKS
def test_a_notebook_is_stored_without_outputs(name):
    cells = json.loads((EXAMPLES / f"{name}.ipynb").read_text(encoding="utf-8"))["cells"]
    assert cells and not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.sweep
@NOTEBOOKS
def test_a_notebook_runs_and_draws(name, tmp_path):
    command = [sys.executable, "-m", "jupyter", "execute", EXAMPLES / f"{name}.ipynb", "--output", tmp_path / "ran"]
    environment = {key: value for key, value in os.environ.items() if key != "MPLBACKEND"}
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), environment["PATH"]])
    subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True)
    cells = json.loads((tmp_path / "ran.ipynb").read_text(encoding="utf-8"))["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    assert sum("image/png" in each.get("data", ()) for each in outputs) >= 3
    assert [each["text"] for each in outputs if each.get("name") == "stderr"] == []


def test_kalman(run):
    out = run("kalman.py")
    filtered, direct = numbers(r": (\S+)", out)
    assert filtered == pytest.approx(direct, abs=1e-5)
    assert numbers(r"fitted (\S+),", out) == pytest.approx(numbers(r"true (\S+)", out), rel=0.25)


def test_sampler(run):
    out = run("sampler.py")
    assert numbers(r"sampled (\S+),", out) == pytest.approx(numbers(r"exact (\S+)", out), rel=0.04)
    assert "eager calls: 0" in out
