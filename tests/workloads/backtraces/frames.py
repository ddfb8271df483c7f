"""Takes memory in many kinds of frame, and prints the interpreter's own traceback of each place.

A line of output has a size, and then a function and a line for each frame, innermost first.
"""
import asyncio
import ctypes
import mmap
import sys
import threading

# A call through CDLL releases the GIL, and one through PyDLL keeps it.
released, held = ctypes.CDLL(None), ctypes.PyDLL(None)
pages = mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE)
told = []


def tell(size):
    frame, frames = sys._getframe(1), []
    while frame:
        frames.append(f"{frame.f_code.co_name}|{frame.f_lineno}")
        frame = frame.f_back
    told.append("|".join([f"backtrace {size}", *frames]))
    return size


def plain(size):
    return released.malloc(tell(size))


def with_the_gil():
    held.malloc(tell(70002))


class Table:
    def __init__(self, size):
        self.block = plain(size)

    @property
    def größe(self):
        return plain(70004)

    def 表(self):
        return plain(70005)


def generator():
    yield 0
    yield plain(70006)


async def coroutine():
    await asyncio.sleep(0)
    plain(70007)


def recurse(depth):
    return recurse(depth - 1) if depth else plain(70008)


def over_several_lines():
    return [
        0,
        plain(
            70009
        ),
    ]


def specialized():
    for turn in range(3000):
        block = held.malloc(tell(70010)) if turn == 2999 else abs(turn) + 1
    return block


def touch():
    pages[:tell(33 * 4096)] = FILLING


def main():
    plain(70001)
    with_the_gil()
    table = Table(70003)
    table.größe
    table.表()
    list(generator())
    asyncio.run(coroutine())
    recurse(200)
    over_several_lines()
    specialized()
    sorted([1], key=lambda _: [plain(70011) for _ in range(1)])
    exec(compile("\n\nplain(70012)", "made.py", "exec"))
    worker = threading.Thread(target=plain, args=(70013,))
    worker.start()
    worker.join()
    touch()


FILLING = b"x" * (33 * 4096)
print("ready", flush=True)
input()
main()
print(*told, "done", sep="\n", flush=True)
sys.stdin.read()
