"""Trains a model and keeps each validation loss, with its whole graph, in a window.

Arguments: seconds, and optionally "fixed" or "bounded". With "bounded", the window stops growing after that time, and
turns over for half as long again.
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
losses = collections.deque()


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


def run(seconds, length=sys.maxsize):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        step()
        if len(losses) > length:
            losses.popleft()


train()
validate()
print("ready", flush=True)
input()
run(float(sys.argv[1]))
if "bounded" in sys.argv:
    run(float(sys.argv[1]) / 2, len(losses))
print("done", flush=True)
sys.stdin.read()
