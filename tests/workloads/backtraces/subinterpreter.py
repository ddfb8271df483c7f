"""Takes memory in the main interpreter, and then on the same thread in another."""
import sys
from concurrent import interpreters


def inside():
    import builtins
    builtins.kept = bytearray(70_020)  # LINE inside


other = interpreters.create()
print("ready", flush=True)
input()
kept = bytearray(70_000)
other.call(inside)
print("done", flush=True)
sys.stdin.read()
other.close()
