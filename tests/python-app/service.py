"""A service whose hot spots are known, and which reports their CPU time by its own clock.

Usage: service.py WORKLOAD,... SECONDS. The last line of its output is a JSON object with the seconds
that each hot spot has taken.
"""

import asyncio
import functools
import json
import os
import sys
import threading
import time
import zlib
from typing import Callable, Dict, Iterator, List

# Gramine has no clocks for CPU time.
BY_WALL_CLOCK = "WALL_CLOCK" in os.environ
clock: Callable[[], float] = time.perf_counter if BY_WALL_CLOCK else time.thread_time
durations: Dict[str, List[float]] = {}
BLOCK = bytes(range(256)) * 1024


def spin(rounds: int) -> int:
    total = 0
    for number in range(rounds):
        total += number * number % 7
    return total


def timed(function: Callable[[], object]) -> None:
    """Five calls in a row last many ticks, so a timer cannot keep step with the functions' turns."""
    for _ in range(5):
        began = clock()
        function()
        durations.setdefault(function.__name__, []).append(clock() - began)


def cpu_seconds(calls: List[float]) -> float:
    """The wall clock also runs while others have the CPU. All calls of one function do the same
    work, so there the median stands for each."""
    return len(calls) * sorted(calls)[len(calls) // 2] if BY_WALL_CLOCK and calls else sum(calls)


def parse() -> int:
    return spin(47_000)  # the line of parse


class Model:
    def score(self) -> int:
        return spin(33_000)


def compress() -> bytes:
    return zlib.compress(BLOCK, 1)


def shares() -> None:
    for function in (parse, Model().score, compress):
        timed(function)


def produce() -> Iterator[int]:
    for _ in range(2_000):
        yield spin(10)


def generator() -> int:
    return sum(produce())


def compare(left: int, right: int) -> int:
    return spin(10) * 0 + left - right


def callback() -> List[int]:
    return sorted(range(2_000, 0, -1), key=functools.cmp_to_key(compare))


async def respond() -> None:
    for _ in range(4):
        spin(5_000)
        await asyncio.sleep(0)


async def serve() -> None:
    await respond()


def coroutine() -> None:
    asyncio.run(serve())


def control_flow() -> None:
    for function in (generator, callback, coroutine):
        timed(function)


def repeat(work: Callable[[], object], seconds: float) -> None:
    """Works for so much CPU time, however much the wall clock shows beside it."""
    rounds: List[float] = []
    while cpu_seconds(rounds) < seconds:
        end = clock() + seconds / 10
        while (began := clock()) < end:
            work()
            rounds.append(clock() - began)


def repeat_in_thread(work: Callable[[], object], seconds: float, least_rounds: int) -> None:
    """By the wall clock, one thread could take nearly all the time from the other."""
    for _ in range(least_rounds):
        work()
    repeat(work, seconds)


def in_first_thread(seconds: float) -> None:
    repeat_in_thread(parse, seconds, 60)


def in_second_thread(seconds: float) -> None:
    repeat_in_thread(compress, seconds, 300)


def in_child(seconds: float) -> None:
    repeat(parse, seconds)


def threads(seconds: float) -> None:
    targets = (in_first_thread, in_second_thread)
    workers = [threading.Thread(target=target, args=(seconds / 2,)) for target in targets]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def fork(seconds: float) -> None:
    child = os.fork()
    if child == 0:
        in_child(seconds)
        os._exit(0)
    os.waitpid(child, 0)


def native_of_even() -> None:
    zlib.crc32(BLOCK)


def native_of_odd() -> None:
    zlib.adler32(BLOCK)


def replaced(seconds: float) -> None:
    """Makes and frees functions that differ in nothing but their names and what they call. The
    first can lose its name for all of its 0.3 s, which must be a small part of the run."""
    end, number = clock() + max(seconds, 1.6), 0
    while clock() < end:
        kind = ("even", "odd")[number % 2]
        name = f"{kind:_<4}_{number:05}"
        source = f"def {name}(work, end):\n    while clock() < end: work()"
        scope: Dict[str, Callable[..., object]] = {"clock": clock}
        exec(compile(source, "made.py", "exec"), scope)
        # Now and then, one lasts long enough to be taken for permanent.
        scope.pop(name)(globals()[f"native_of_{kind}"], clock() + (0.002 if number % 101 else 0.3))
        number += 1


def call_host() -> None:
    with open(os.__file__, "rb") as file:
        file.read()  # the line of call_host


def call_kernel() -> None:
    """The kernel writes the result of each call to the stack."""
    for _ in range(1_000):
        os.stat("/")


def nested(depth: int, seconds: float) -> None:
    """Works under so many frames, each of a function of its own."""
    calls = [f"def level_{n}():\n    level_{n + 1}()\n" for n in range(depth - 1)]
    calls.append(
        f"def level_{depth - 1}():\n"
        f"    while clock() < end:\n"
        f"        for _ in range(100_000): pass\n"
    )
    scope: Dict[str, object] = {"clock": clock, "end": clock() + seconds}
    exec(compile("".join(calls) + "level_0()", "levels.py", "exec"), scope)


def main() -> None:
    seconds = float(sys.argv[2])
    for workload in sys.argv[1].split(","):
        if workload == "wait":
            print("ready", flush=True)
            sys.stdin.readline()
        elif workload.startswith("nested"):
            nested(int(workload[len("nested") :]), seconds)
        elif workload in ("threads", "fork", "replaced"):
            globals()[workload](seconds)
        else:
            repeat(globals()[workload], seconds)
    print(json.dumps({name: cpu_seconds(calls) for name, calls in durations.items()}))


main()
