"""A small PyTorch training loop that answers the same `run` order as bench.c."""

import statistics
import sys
import time

import torch

WIDTH = 256


def reference() -> float:
    """A fixed computation that allocates nothing."""
    start = time.perf_counter()
    value = 0
    for _ in range(4):
        for step in range(250):
            value ^= step
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(1)
    layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()]
    network = torch.nn.Sequential(*layers, torch.nn.Linear(WIDTH, 1))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.001)

    def loss() -> torch.Tensor:
        return torch.mean(network(torch.randn(64, WIDTH)) ** 2)

    print("ready", flush=True)
    for order in sys.stdin:
        references: list[float] = []
        start = time.perf_counter()
        while time.perf_counter() < start + float(order.split()[2]):
            optimizer.zero_grad()
            torch.autograd.backward(loss())
            optimizer.step()
            loss().item()
            references.append(reference())
        each = (time.perf_counter() - start) / len(references)
        print("result", each / statistics.median(references) - 1, flush=True)


if __name__ == "__main__":
    main()
