"""A small PyTorch training loop that answers the same `run` order as bench.c."""

import statistics
import sys
import time

import torch

WIDTH = 256
BATCH = 5
OPERANDS = torch.ones(3, 128, 128).unbind()


def reference() -> float:
    """The time of a fixed computation of the same kind as the work."""
    start = time.perf_counter()
    torch.mm(OPERANDS[0], OPERANDS[1], out=OPERANDS[2])
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(1)
    layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()]
    network = torch.nn.Sequential(*layers, torch.nn.Linear(WIDTH, 1))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.001)

    def loss() -> torch.Tensor:
        return torch.mean(network(torch.randn(64, WIDTH)) ** 2)

    def step() -> float:
        optimizer.zero_grad()
        torch.autograd.backward(loss())
        optimizer.step()
        loss().item()
        return reference()

    print("ready", flush=True)
    for order in sys.stdin:
        batches: list[float] = []
        end = time.perf_counter() + float(order.split()[2])
        while (start := time.perf_counter()) < end:
            unit = statistics.median(step() for _ in range(BATCH))
            batches.append((time.perf_counter() - start) / BATCH / unit - 1)
        print("result", statistics.mean(batches), flush=True)


if __name__ == "__main__":
    main()
