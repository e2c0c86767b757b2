"""Running each backend in a process of its own, so that a crash or a hang fails that backend only."""

import asyncio
import bisect
import contextlib
import dataclasses
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import IO, TypeAlias

from unifiedopt.adapters import registry
from unifiedopt.conformance.record import BackendRecord, Run
from unifiedopt.conformance.selection import Selection

Progress: TypeAlias = Callable[[BackendRecord, int | None, bool], None]
"""Takes a record as far as it has got, its final number of runs if known, and whether its process has ended."""

SLOWEST_FIRST = ("jax", "tensorflow", "mlx", "paddle", "torch", "numpy")
"""JAX needs Numba kernels of its own. TensorFlow compiles most of those that the later backends find in the cache."""
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2", "OMP_WAIT_POLICY": "PASSIVE"}
"""OpenMP's threads would spin between the tiny steps, on the cores that the other backends need."""
LONGEST_MESSAGE = 1 << 26
OUTPUT_LINES = 12


def record_all(
    backends: Sequence[str], selection: Selection, jobs: int, timeout: float, progress: Progress
) -> list[BackendRecord]:
    """`timeout` is the longest that a process may go without finishing a run."""
    records = [BackendRecord(backend, selection) for backend in backends]
    order = {name: place for place, name in enumerate(SLOWEST_FIRST)}
    queue, jobs = sorted(records, key=lambda record: order.get(record.backend, len(order))), min(jobs, len(records))

    async def fill_all() -> None:
        free = asyncio.Semaphore(jobs)

        async def fill(record: BackendRecord, turn: int) -> None:
            async with free:
                # Processes that start at the same case would all compile the same kernels at the same time.
                await _Worker(record, timeout, progress).fill(start=turn % jobs / jobs)

        await asyncio.gather(*map(fill, queue, range(len(queue))))

    asyncio.run(fill_all())
    return records


class _Worker:
    def __init__(self, record: BackendRecord, timeout: float, progress: Progress) -> None:
        self._record, self._timeout, self._progress = record, timeout, progress
        self._places: list[int] = []
        self._total: int | None = None

    async def fill(self, start: float) -> None:
        record = self._record
        environment = {**QUIET, **os.environ, "JAX_ENABLE_X64": "1"}
        environment.pop(registry.VARIABLE, None)
        selection = json.dumps(dataclasses.asdict(record.selection))
        arguments = "-P", "-m", f"{__package__}.worker", record.backend, selection, str(start)
        self._progress(record, None, False)
        with tempfile.TemporaryFile() as output:
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                *arguments,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=output,
                env=environment,
                limit=LONGEST_MESSAGE,
            )
            try:
                finished = await self._listen(process)
                ending = None if finished else _ending(await asyncio.wait_for(process.wait(), self._timeout))
            except TimeoutError:
                ending = f"gave no answer for {self._timeout:g} s (see --timeout)"
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        process.kill()
                await process.wait()
            if ending:
                self._fail(ending, output)
        self._progress(record, self._total, True)

    async def _listen(self, process: asyncio.subprocess.Process) -> bool:
        """Whether the worker got to its end."""
        assert process.stdout
        record = self._record
        while (line := await asyncio.wait_for(process.stdout.readline(), self._timeout)).endswith(b"\n"):
            if not line.startswith(b'{"'):  # printed at start-up, before the worker could divert it
                continue
            message = json.loads(line)
            if "done" in message:
                return True
            record.stopped_at = message.get("starting")
            if "environment" in message:
                record.environment, self._total = message["environment"], message["total"]
            if "run" in message:
                index = bisect.bisect(self._places, message["place"])
                self._places.insert(index, message["place"])
                record.runs.insert(index, Run.from_data(message["run"]))
            self._progress(record, self._total, False)
        return False

    def _fail(self, ending: str, output: IO[bytes]) -> None:
        record = self._record
        where = "during {} {} on the {} engine".format(*record.stopped_at) if record.stopped_at else "outside any case"
        output.seek(max(0, output.seek(0, os.SEEK_END) - 4096))
        last_lines = output.read().decode(errors="replace").strip().splitlines()[-OUTPUT_LINES:]
        record.failure = "\n".join([f"its process {ending} {where}", *last_lines])


def _ending(code: int) -> str:
    return f"ended with status {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
