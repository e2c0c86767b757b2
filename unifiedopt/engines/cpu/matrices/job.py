"""The kernel that makes a lowered program's calls, and the tables that it reads.

Small weights are shared out: a thread makes all the calls for one, in scratch space of its own that stays in its
cache. On a large weight the threads work *together*, each on some parts of every call.
"""

import threading
from collections.abc import Sequence

import numpy as np

from unifiedopt.adapters.base import Array
from unifiedopt.adapters.math import Lengths, Tensor
from unifiedopt.adapters.memory import CACHE_LINE, Memory, aligned_empty
from unifiedopt.engines.cpu import kernels, threads
from unifiedopt.engines.cpu.job import Tables
from unifiedopt.engines.cpu.matrices.calls import BYTES, CONSTANTS, NUMBERS, PRIVATE, Argument
from unifiedopt.engines.cpu.matrices.lowering import lowered
from unifiedopt.engines.cpu.matrices.products import PRIVATE_VALUES
from unifiedopt.program.task import Task, cached_by_task

WORK_PER_THREAD, WORK_PER_TEAM_THREAD = 1 << 24, 1 << 20
"""Less does not pay for waking a thread, or for calling one of a framework's own."""
TOGETHER_FROM = 1 << 28
"""The work on a weight that is worth sharing, if whole weights would not keep all threads busy."""
MOST_SCRATCH_APART = 1 << 24
"""Bytes. Threads share any larger scratch space, so that its size does not grow with their number."""
MOST_SCRATCH_KEPT = 1 << 27
"""Bytes. A larger space is freed after each step."""
FRAME_BYTES = 1 << 14
WORDS = (
    "next_item", "finished", "next_thread", "next_job", "space", "thread_bytes", "shared", "table", "weight_count",
    "array_count", "scalars", "scalar_stride", "constants", "items", "item_count", "calls",
)  # fmt: skip
"""Those of a job. `space` has `thread_bytes` for each thread, and `shared` is the scratch space if they work together.
An item is a call, one of its parts, and how many of the weight's items come before that call. `calls` has the address
of each weight's list: the number of calls, and the address of each one's words. Those are its kernel, parts, guard,
the guard's truth, and the count of its arguments. Then comes each argument, as the number of a base and an offset."""
BASES = None, "<scratch>", PRIVATE, NUMBERS, CONSTANTS
"""The weight's arrays follow. A plain number is an offset from the first, which is 0."""

_WORD = {name: place for place, name in enumerate(WORDS)}
DRIVER = """
def kernel(job):
    own = job[{space}] + add_atomically(words(address_of(job), {next_thread})) * job[{thread_bytes}]
    frame, bases = words(own, 0), words(own + {frame_bytes} // 2, 0)
    while address_of(job) != 0:
        shared, count, finished = job[{shared}], job[{weight_count}], words(address_of(job), {finished})
        items = job[{item_count}] if shared else 1
        number = add_atomically(job)
        if number >= count * items:
            job = words(job[{next_job}], 0)
            continue
        weight, item = number // items, words(job[{items}], number % items * 3)
        bases[0], bases[1], bases[2] = 0, shared if shared else own + {own_bytes}, own + {frame_bytes}
        bases[3], bases[4] = job[{scalars}] + 8 * weight * job[{scalar_stride}], job[{constants}]
        for k in range(job[{array_count}]):
            bases[5 + k] = words(job[{table}], k * count)[weight]
        while (shared != 0) & (load_atomically(finished) < weight * items + item[2]):
            give_way(0)
        calls = words(words(job[{calls}], 0)[weight], 0)
        for place in range(item[0], item[0] + 1 if shared else calls[0]):
            call = words(calls[1 + place], 0)
            if doubles(bases[3], 0)[0] == 0 or (call[2] >= 0 and (reals(bases[1] + call[2], 0)[0] != 0) != call[3]):
                continue
            for k in range(call[4]):
                frame[1 + k] = bases[call[5 + 2 * k]] + call[6 + 2 * k]
            for part in range(item[1], item[1] + 1 if shared else call[1]):
                frame[0] = part
                call_kernel(call[0], frame)
        add_atomically(finished)
    return 0
"""
OWN_BYTES = FRAME_BYTES + 8 * PRIVATE_VALUES

_kept = threading.local()


class Listing:
    """A lowered program in the form that the driver reads, with its kernels loaded."""

    def __init__(self, task: Task, order: Lengths, sharers: int) -> None:
        program = lowered(task, order, sharers)
        assert program is not None
        bases = [*BASES, *program.arrays]

        def located(argument: Argument) -> tuple[int, int]:
            if isinstance(argument, int):
                return 0, argument
            buffer, offset = argument.buffer, argument.offset * BYTES[argument.buffer.dtype]
            return (bases.index(buffer.name), offset) if buffer.name else (1, program.places[buffer] + offset)

        self.driver = kernels.load(DRIVER.format(**_WORD, frame_bytes=FRAME_BYTES, own_bytes=OWN_BYTES), task.dtype)
        self.arrays, self.scratch, self._words = program.arrays, program.scratch, []
        items: list[tuple[int, int, int]] = []
        for number, (call, guard) in enumerate(program.calls):
            flag = (located(guard[0])[1], guard[1]) if guard else (-1, 0)
            head = kernels.load(call.text, task.dtype).address, call.parts, *flag, len(call.arguments)
            self._words.append(np.array([*head, *(word for one in call.arguments for word in located(one))], np.int64))
            items += [(number, part, len(items)) for part in range(call.parts)]
        self.calls = np.array([len(self._words), *(words.ctypes.data for words in self._words)], np.int64)
        self.items, self.constants = np.array(items, np.int64), np.array(program.constants, task.dtype)
        self.work = sum(call.work for call, guard in program.calls if not guard)


listing = cached_by_task(Listing)


class MatrixJob(Tables):
    """A lowered program, set up for the weights of one batch."""

    def __init__(self, task: Task, orders: Sequence[Lengths], memory: Memory, each: bool) -> None:
        self._task, self._orders, self._memory = task, orders, memory
        self._alone = [listing(task, order, 1) for order in orders]
        own = self._alone[0]
        super().__init__(task, own.arrays, len(orders), WORDS, each)
        self.work, self.size, self._threads = own.work, len(orders) * own.work, 0
        self.all_work = self.size
        """That of this job and those that run with it."""
        self._point("constants", own.constants)
        self._words[_WORD["array_count"]] = len(own.arrays)

    def set_scalars(self, rows: Sequence[Sequence[float] | None], norm: Tensor, shares_memory: bool) -> None:
        self._fill_scalars(rows, norm)
        if (count := 1 if shares_memory else self._memory.threads()) != self._threads:
            self._divide(count)
        self._space = _space(count * self._thread_bytes + self._shared_bytes)

    def _divide(self, count: int) -> None:
        """Share the work among this many threads. Only weights of one memory order have the same items."""
        orders, scratch = self._orders, max(own.scratch for own in self._alone)
        is_few = len(orders) < count and self.work >= max(TOGETHER_FROM, self.all_work / (2 * count))
        self._together = (is_few or scratch > MOST_SCRATCH_APART) and len(set(orders)) == 1
        self._listings = [listing(self._task, orders[0], count)] * len(orders) if self._together else self._alone
        self._shared_bytes = scratch * self._together
        self._thread_bytes = OWN_BYTES + scratch - self._shared_bytes
        self._point("calls", np.array([own.calls.ctypes.data for own in self._listings], np.int64))
        self._words[_WORD["item_count"]] = len(self._point("items", self._listings[0].items))
        self._threads = count

    @staticmethod
    def run_all(jobs: list["MatrixJob"]) -> None:
        """A thread that finds no weight left in one job goes on to the next, so the largest come first."""
        chains: dict[object, list[MatrixJob]] = {}
        for job in sorted(jobs, key=lambda job: -job.work * (job._threads > 1)):
            chains.setdefault(job if job._together else job._task.dtype, []).append(job)
        for chain in chains.values():
            first, widest = chain[0], max(chain, key=lambda job: job._thread_bytes)
            count, size, space = widest._threads, widest._thread_bytes, widest._space.ctypes.data
            for job, following in zip(chain, [*(job._address for job in chain[1:]), 0]):
                shared = (space + count * size) * job._together
                for place, word in enumerate((0, 0, 0, following, space, size, shared)):
                    job._words[place] = word
            team, driver = first._memory.team(), first._alone[0].driver
            count = min(count, sum(job.size for job in chain) // (WORK_PER_TEAM_THREAD if team else WORK_PER_THREAD))
            if count > 1:
                threads.run(driver, first._address, count, team)
            else:
                driver.call(first._address)
            for job in chain:
                del job._space


def _space(size: int) -> Array:
    """All the jobs that a Python thread runs take turns in one space."""
    space: Array | None = getattr(_kept, "space", None)
    if space is None or len(space) < size:
        space = aligned_empty((size + CACHE_LINE,), np.uint8)
        if size <= MOST_SCRATCH_KEPT:
            _kept.space = space
    return space
