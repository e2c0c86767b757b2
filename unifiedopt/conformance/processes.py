"""Running each backend in a process of its own, so that a crash or a hang costs one column."""

import asyncio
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
from unifiedopt.conformance.record import Record, Run
from unifiedopt.conformance.selection import Selection

Progress: TypeAlias = Callable[[Record, int | None, bool], None]
"""Takes a record as far as it has got, the number of runs that it will have, and whether its process has ended."""

SLOWEST_FIRST = ("tensorflow", "numpy", "jax", "paddle", "torch")
"""NumPy comes early because the Numba kernels that it compiles then serve the later ones."""
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2", "OMP_WAIT_POLICY": "PASSIVE"}
"""OpenMP's threads would spin between the tiny steps, on the cores that the other backends need."""
LONGEST_MESSAGE = 1 << 26
OUTPUT_LINES = 12


def record_all(
    backends: Sequence[str], selection: Selection, jobs: int, timeout: float, progress: Progress
) -> list[Record]:
    """`timeout` is the longest that a process may go without finishing a run."""
    records = [Record(backend, selection) for backend in backends]
    order = {name: place for place, name in enumerate(SLOWEST_FIRST)}

    async def fill_all() -> None:
        free = asyncio.Semaphore(jobs)

        async def fill(record: Record) -> None:
            async with free:
                await _Worker(record, timeout, progress).fill()

        await asyncio.gather(*map(fill, sorted(records, key=lambda record: order.get(record.backend, len(order)))))

    asyncio.run(fill_all())
    return records


class _Worker:
    def __init__(self, record: Record, timeout: float, progress: Progress) -> None:
        self._record, self._timeout, self._progress = record, timeout, progress
        self._running: list[str] | None = None
        self._total: int | None = None

    async def fill(self) -> None:
        record = self._record
        environment = {**QUIET, **os.environ, "JAX_ENABLE_X64": "1"}
        environment.pop(registry.VARIABLE, None)
        arguments = (
            "-P",
            "-m",
            f"{__package__}.worker",
            record.backend,
            json.dumps(dataclasses.asdict(record.selection)),
        )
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
                ending = None if await self._listen(process) else _ending(await self._in_time(process))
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
        while (line := await asyncio.wait_for(process.stdout.readline(), self._timeout)).endswith(b"\n"):
            if not line.startswith(b'{"'):  # printed at start-up, before the worker could divert it
                continue
            message = json.loads(line)
            if "done" in message:
                return True
            self._running = message.get("starting")
            if "environment" in message:
                self._record.environment, self._total = message["environment"], message["total"]
            if "run" in message:
                self._record.runs.append(Run.from_data(message["run"]))
            self._progress(self._record, self._total, False)
        return False

    async def _in_time(self, process: asyncio.subprocess.Process) -> int:
        return await asyncio.wait_for(process.wait(), self._timeout)

    def _fail(self, ending: str, output: IO[bytes]) -> None:
        record = self._record
        where = "during {} {} on the {} engine".format(*self._running) if self._running else "outside any case"
        output.seek(max(0, output.seek(0, os.SEEK_END) - 4096))
        last_lines = output.read().decode(errors="replace").strip().splitlines()[-OUTPUT_LINES:]
        record.failure = "\n".join([f"its process {ending} {where}", *last_lines])
        record.stopped_at = self._running


def _ending(code: int) -> str:
    return f"ended with status {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
