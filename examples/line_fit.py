"""A line by least squares: the textbook's experiment, then real data."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes

import minigrad as mg
from minigrad import nn, optim, plot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--lr", type=float, default=0.002)
parser.add_argument("--figures", type=Path, default=Path("figures"), help="the folder to draw in")
options = parser.parse_args()
options.figures.mkdir(parents=True, exist_ok=True)
squared_error = nn.MSELoss(reduction="sum")  # The chapter's loss is a sum, not a mean.


def line(intercept, slope):
    model = nn.Linear(1, 1, dtype=np.float64)
    model.load_state_dict({"bias": [intercept], "weight": [[slope]]})
    return model


def report(title, model, x, y):
    best = np.linalg.lstsq(np.column_stack([np.ones(len(x)), x]), y)[0]
    print(f"{title}\n  descent:       y = {model.bias.item():.4f} + {model.weight.item():.4f} x")
    print(f"  least squares: y = {best[0]:.4f} + {best[1]:.4f} x")


def save(ax, name):
    ax.figure.savefig(options.figures / name, dpi=110)
    plt.close(ax.figure)


# Noisy points near y = 2 + 5x. Each step of SGD sees a few of them.
mg.manual_seed(0)
x = mg.generator().uniform(0, 5, (40, 1))
y = 2 + 5 * x[:, 0] + mg.generator().normal(0, 1, 40)
model = line(1.2, 4.1)
optimizer = optim.SGD(model.parameters(), lr=options.lr)
history = mg.History(path={name: [p.numpy()] for name, p in model.named_parameters()})
for _ in range(options.epochs):
    some_x, some_y = next(iter(mg.batches(x, y, batch_size=5)))
    optimizer.zero_grad()
    squared_error(model(some_x), some_y).backward()
    optimizer.step()
    for name, parameter in model.named_parameters():
        history.path[name].append(parameter.numpy())
report(f"Points near y = 2 + 5x, after {options.epochs} steps of SGD", model, x, y)

ax = None
for intercept, slope in [(8, 1), (0, 7), (2, 5)]:
    guess = line(intercept, slope)
    ax = plot.fitted_curve(guess, x, y, label=f"{intercept} + {slope}x: L = {squared_error(guess(x), y):.0f}", ax=ax)
save(ax, "candidates.png")
save(plot.loss_surface(model, x, y, loss=squared_error, ranges=((1, 3), (4, 6)), history=history), "descent.png")
save(plot.fitted_curve(model, x, y), "line.png")

# Disease progression against body mass index, standardised, by full-batch descent.
data = load_diabetes(as_frame=True)
bmi = (data.data.bmi - data.data.bmi.mean()) / data.data.bmi.std()
model = line(0, 0)
optimizer = optim.SGD(model.parameters(), lr=options.lr / 4)  # There are many more points in the sum.
mg.fit(model, bmi, data.target, loss=squared_error, optimizer=optimizer, epochs=options.epochs)
report("Diabetes progression against BMI", model, bmi, data.target)
save(plot.fitted_curve(model, bmi, data.target), "diabetes.png")
print(f"The figures are in {options.figures}/")
