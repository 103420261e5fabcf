"""A physics-informed network: solve u″ = −u with u(0) = 0 and u′(0) = 1, whose answer is sin."""

import argparse
import sys

import numpy as np

import minigrad as mg
from minigrad import nn, optim

sys.stdout.reconfigure(errors="backslashreplace")  # Some consoles and files cannot hold every letter.
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=3000)
parser.add_argument("--lr", type=float, default=0.01)
options = parser.parse_args()

mg.manual_seed(0)
network = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = optim.Adam(network.parameters(), lr=options.lr)
schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)


@mg.compile
def step(points):
    x = mg.Tensor(points, requires_grad=True)
    u = network(x - np.pi)  # Centred, as tanh prefers.
    (slope,) = mg.autograd.grad(u.sum(), x, create_graph=True)
    (curvature,) = mg.autograd.grad(slope.sum(), x, create_graph=True)
    loss = ((curvature + u) ** 2).mean() + u[0, 0] ** 2 + (slope[0, 0] - 1) ** 2
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


for _ in range(options.epochs):
    loss = step(np.linspace(0, 2 * np.pi, 128, dtype=np.float32)[:, None])
    schedule.step()

x = np.linspace(0, 2 * np.pi, 1001)[:, None]
print(
    f"Loss: {loss:.1e}\nLargest error against sin on [0, 2π]: {abs(network(x - np.pi).numpy() - np.sin(x)).max():.1e}"
)
