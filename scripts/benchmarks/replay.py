"""Replays what trace.c recorded on any number of workers, by the rules of base/parallel.c."""

import heapq
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

# Assumed for waking a loop's threads and for its barrier.
LOOP_SECONDS = 20e-6
FILE_LOCK, ADDRESS_LOCK = "F", "A"


@dataclass(frozen=True)
class Work:
    seconds: float
    lock: str = ""


@dataclass(frozen=True)
class Loop:
    lanes: int
    items: list["Task"] = field(default_factory=list)


Task = list[Work | Loop]


@dataclass(frozen=True)
class Trace:
    root: Task
    seconds: float
    moved_bytes: int


def read_trace(*paths: Path) -> Trace:
    """Each step takes its least time in the recordings. A pause of the machine, which hits one
    step in a recording, would else hold up all workers."""
    root: Task = []
    task, total, number = root, 0.0, "0"
    open_loops: list[tuple[Loop, Task]] = []
    for lines in zip(*(path.read_text().splitlines() for path in paths), strict=True):
        kind, _, number = lines[0].split()
        seconds = min(float(line.split()[1]) for line in lines)
        total += seconds
        task.append(Work(seconds, kind if kind in (FILE_LOCK, ADDRESS_LOCK) else ""))
        if kind == "L":
            open_loops.append((Loop(int(number)), task))
        elif kind == "I":
            task = []
            open_loops[-1][0].items.append(task)
        elif kind == "E":
            loop, task = open_loops.pop()
            task.append(loop)
    return Trace(root, total, int(number))


@dataclass
class Running:
    """A loop that has begun. Its owner takes items too, and then waits for the others."""

    items: deque[Task]
    free_lanes: int
    takers: int = 0
    waiting: "Worker | None" = None


# Yields when to go on, or a loop to wait for.
Worker = Iterator[float | Running]


class Replay:
    def __init__(self, workers: int, locks: tuple[str, ...]) -> None:
        self.now = 0.0
        self.idle = workers - 1
        self.lock_free_at = dict.fromkeys(locks, 0.0)
        self.offered: deque[Running] = deque()
        self.events: list[tuple[float, int, Worker]] = []
        self.order = count()

    def seconds_for(self, root: Task) -> float:
        self.schedule(0, self.run_task(root, is_root=True))
        while self.events:
            self.now, _, worker = heapq.heappop(self.events)
            step = next(worker, None)
            if isinstance(step, Running):
                step.waiting = worker
            elif step is not None:
                self.schedule(step, worker)
        return self.now

    def schedule(self, time: float, worker: Worker) -> None:
        heapq.heappush(self.events, (time, next(self.order), worker))

    def run_task(self, task: Task, is_root: bool = False) -> Worker:
        for step in task:
            if isinstance(step, Loop):
                yield from self.run_loop(step, is_root)
            elif step.lock in self.lock_free_at:
                end = max(self.now, self.lock_free_at[step.lock]) + step.seconds
                self.lock_free_at[step.lock] = end
                yield end
            else:
                yield self.now + step.seconds

    def run_loop(self, loop: Loop, is_outermost: bool) -> Worker:
        yield self.now + LOOP_SECONDS
        running = Running(deque(loop.items), min(loop.lanes, len(loop.items)) - 1)
        self.offered.append(running)
        self.send_helpers()
        yield from self.take_items(running)
        if running.takers:
            # Only the owner of an outermost loop may help with inner ones while it waits.
            self.idle += is_outermost
            self.send_helpers()
            yield running
            self.idle -= is_outermost

    def take_items(self, running: Running) -> Worker:
        running.takers += 1
        while running.items:
            yield from self.run_task(running.items.popleft())
        running.takers -= 1
        if not running.takers and running.waiting:
            self.schedule(self.now, running.waiting)
            running.waiting = None

    def help_with(self, running: Running) -> Worker:
        yield from self.take_items(running)
        self.idle += 1
        self.send_helpers()

    def send_helpers(self) -> None:
        while self.idle > 0 and self.offered:
            running = self.offered[0]
            if running.items and running.free_lanes:
                running.free_lanes -= 1
                self.idle -= 1
                self.schedule(self.now, self.help_with(running))
            else:
                self.offered.popleft()


def replay(trace: Trace, workers: int, locks: tuple[str, ...] = (FILE_LOCK, ADDRESS_LOCK)) -> float:
    return Replay(workers, locks).seconds_for(trace.root)
