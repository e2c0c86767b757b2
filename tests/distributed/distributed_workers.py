"""Starts each set of workers once, and hands the tests what every scenario returned on each of them."""

import os
import pickle
import subprocess
import sys
import time
import traceback
from pathlib import Path

TIMEOUT = 400
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


class Results:
    def __init__(self, folder, count):
        self.folder = folder
        self._ranks = [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(count)]

    def __getitem__(self, scenario):
        """One result for each worker."""
        results = [results[scenario] for results in self._ranks]
        for result in results:
            assert not isinstance(result, Exception), result
        return results


def start(script, folder, environments):
    """One process for each of `environments`."""
    logs = [folder / f"{rank}.log" for rank in range(len(environments))]
    processes = []
    try:
        for rank, (log, environment) in enumerate(zip(logs, environments)):
            with log.open("w") as output:
                command = [sys.executable, str(Path(__file__).with_name(script)), str(folder), str(rank)]
                processes.append(
                    subprocess.Popen(
                        command, env=os.environ | LOOPBACK | ON_CPU | environment, stdout=output, stderr=output
                    )
                )
        codes = [process.wait(TIMEOUT) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(codes), "\n".join(log.read_text()[-3000:] for log in logs)
    return Results(folder, len(logs))


def arguments():
    """In a worker: its folder and its rank."""
    return Path(sys.argv[1]), int(sys.argv[2])


def serve(scenarios):
    """In a worker: run every scenario, in the order that all workers share."""
    results = {}
    for name, scenario in scenarios.items():
        started = time.process_time()
        try:
            results[name] = scenario()
        except Exception:
            results[name] = RuntimeError(traceback.format_exc())
            print(results[name])
        print(f"{time.process_time() - started:.2f} s of CPU for {name}", flush=True)
    folder, rank = arguments()
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
