"""Read handwritten 8×8 digits, with a multilayer perceptron and with a convolutional network."""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import minigrad as mg
from minigrad import nn, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--lr", type=float, default=0.01)
options = parser.parse_args()

digits = load_digits()
x, x_test, y, y_test = train_test_split(
    digits.images[:, None] / 16, digits.target, random_state=0, stratify=digits.target
)

mg.manual_seed(0)
models = {
    "MLP": nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)),
    "CNN": nn.Sequential(
        nn.Conv2d(1, 16, 3, padding="same"),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(128, 10),
    ),
}
for name, model in models.items():
    optimizer = optim.AdamW(model.parameters(), lr=options.lr)
    mg.fit(
        model,
        x,
        y,
        loss=nn.CrossEntropyLoss(label_smoothing=0.1),
        optimizer=optimizer,
        scheduler=optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs),
        epochs=options.epochs,
        batch_size=64,
    )
    print(f"{model}\n{name} held-out accuracy: {np.mean(model.eval()(x_test).argmax(1) == y_test):.1%}\n")
