"""Trains a model and keeps each validation loss, with its whole graph, in a window.

Arguments: seconds, the length of the window, and optionally "fixed". A window of up to 1,000 is filled first, however
long that takes, and the run goes on for at least as long again.
"""
import collections
import sys
import time

import torch

torch.set_num_threads(1)
WIDTH = 256
layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()]
model = torch.nn.Sequential(*layers, torch.nn.Linear(WIDTH, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
losses = collections.deque(maxlen=int(sys.argv[2]))


def train():
    optimizer.zero_grad()
    model(torch.randn(64, WIDTH)).square().mean().backward()
    optimizer.step()


def validate():
    batch = torch.randn(64, WIDTH)  # LINE input
    loss = model(batch).square().mean()  # LINE activations
    losses.append(loss.item() if "fixed" in sys.argv else loss)


def step():
    for _ in range(3):
        train()
    validate()


def run(seconds):
    start = time.monotonic()
    while len(losses) < losses.maxlen <= 1000:
        step()
    end = start + max(seconds, 2 * (time.monotonic() - start))
    while time.monotonic() < end:
        step()


train()
validate()
print("ready", flush=True)
input()
run(float(sys.argv[1]))
print("done", flush=True)
sys.stdin.read()
