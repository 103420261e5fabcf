"""A neuron by the delta rule: the textbook's worked example, then real data."""

import argparse
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import explain, nn, optim, oracles, plot

sys.stdout.reconfigure(errors="backslashreplace")  # Some consoles and files cannot hold every letter.
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=1000)
parser.add_argument("--lr", type=float, default=1.0, help="the textbook's η")
parser.add_argument("--figures", type=Path, default=Path("figures"), help="the folder to draw in")
options = parser.parse_args()
options.figures.mkdir(parents=True, exist_ok=True)

# The worked example, with its bias held fixed.
neuron = nn.Sequential(nn.Linear(2, 1, dtype=np.float64), nn.Sigmoid())
neuron.load_state_dict({"0.weight": [[0.4, 0.5]], "0.bias": [-0.6]})
neuron[0].bias.requires_grad = False
print(explain.delta_rule(neuron, x=[4, 2], y=0.5, lr=1, epochs=4))

# Its graph, where the gradient at h is −δ.
w, x = mg.Tensor([0.4, 0.5], requires_grad=True), mg.Tensor([4.0, 2.0])
h = x @ w - 0.6
error = (0.5 - F.sigmoid(h)) ** 2 / 2
error.backward()
plot.graph(error, {"w": w, "x": x, "h": h, "E": error}).figure.savefig(options.figures / "graph.png", dpi=110)

# Benign or malignant, from 30 measurements. The scaling is learned from the training rows alone.
features, labels = load_breast_cancer(return_X_y=True, as_frame=True)
x, x_test, y, y_test = train_test_split(features, labels, random_state=0, stratify=labels)
x, x_test = (x - x.mean()) / x.std(), (x_test - x.mean()) / x.std()

mg.manual_seed(0)
neuron = nn.Sequential(nn.Linear(30, 1, dtype=np.float64), nn.Sigmoid())
start_w, start_b = neuron[0].weight.numpy()[0], neuron[0].bias.item()
optimizer = optim.SGD(neuron.parameters(), lr=options.lr / 2)  # The textbook's E is half of MSELoss.
history = mg.fit(neuron, x, y, loss=nn.MSELoss(), optimizer=optimizer, epochs=options.epochs, progress=True)
plot.loss_curve(history).figure.savefig(options.figures / "mse.png", dpi=110)

oracle = oracles.train_delta_rule(x, y, start_w, start_b, lr=options.lr, epochs=options.epochs)
print(f"\nHeld-out accuracy: {np.mean((neuron(x_test).numpy()[:, 0] > 0.5) == y_test):.1%}")
print(f"Largest difference from the oracle's weights: {abs(neuron[0].weight.numpy()[0] - oracle.w).max():.1e}")
