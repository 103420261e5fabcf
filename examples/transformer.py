"""A small character-level transformer. It learns a text file of your choice, then writes more of it."""

import argparse
import sys
from pathlib import Path

import numpy as np

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim

sys.stdout.reconfigure(errors="backslashreplace")  # Some consoles and files cannot hold every letter.
CONTEXT, WIDTH, HEADS, BATCH = 32, 64, 4, 16


class Block(nn.Module):
    def __init__(self):
        self.norm, self.qkv, self.merge = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = self.qkv(self.norm(x)).reshape(batch, length, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, symbols):
        self.symbols, self.positions = nn.Embedding(symbols, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, symbols))

    def forward(self, codes):
        return self.layers(self.symbols(codes) + self.positions(np.arange(codes.shape[1])))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--lr", type=float, default=0.005)
options = parser.parse_args()
try:
    text = options.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeError) as error:
    parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
if len(text) <= CONTEXT:
    parser.error(f"the text needs more than {CONTEXT} characters")
alphabet, codes = np.unique(list(text), return_inverse=True)
windows = np.lib.stride_tricks.sliding_window_view(codes, CONTEXT + 1)

mg.manual_seed(0)
model = Transformer(len(alphabet))
optimizer = optim.AdamW(model.parameters(), lr=options.lr)
schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
for step in range(options.steps):
    batch = windows[mg.generator().integers(len(windows), size=BATCH)]
    loss = F.cross_entropy(model(batch[:, :-1]).reshape(-1, len(alphabet)), batch[:, 1:].ravel())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    if step % max(1, options.steps // 10) == 0 or step == options.steps - 1:
        print(f"step {step}: loss {loss:.3f}")

written = list(codes[:CONTEXT])
with mg.no_grad():
    for _ in range(300):
        logits = model(np.array([written[-CONTEXT:]])).numpy()[0, -1]
        written.append(np.argmax(logits / 0.7 + mg.generator().gumbel(size=len(alphabet))))  # A draw from the softmax.
print("".join(alphabet[written]))
