"""The process of one backend: `python -m unifiedopt.conformance.worker BACKEND SELECTION START`.

It writes one JSON object a line: "environment" and "total" first, then "starting" before each "run", and "done".
It begins the share START of the way through the cases, and comes round to the first ones afterwards.
"""

import faulthandler
import gc
import json
import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import numpy as np

from unifiedopt import rules
from unifiedopt.adapters import registry
from unifiedopt.conformance.catalogue import make_case
from unifiedopt.conformance.observe import hides_compiler
from unifiedopt.conformance.selection import Selection
from unifiedopt.conformance.trial import try_case
from unifiedopt.errors import UnifiedOptError


def messages(name: str, selection: Selection, start: float) -> Iterator[dict[str, Any]]:
    backend = registry.load(name)
    exec(selection.setup, {"__name__": "setup"})
    environment = {
        "version": backend.version,
        "device": backend.describe(backend.variable(np.zeros(1, np.float32))).device or "default",
        "unifiedopt": metadata.version("unifiedopt"),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
    }
    hidden = hides_compiler(backend)
    tasks = [(optimizer, case, selection.engines_for(optimizer, hidden)) for optimizer, case in selection.pairs()]
    yield {"environment": environment, "total": sum(len(engines) for _, _, engines in tasks)}
    first = int(start * len(tasks))
    for place in (*range(first, len(tasks)), *range(first)):
        optimizer, case, engines = tasks[place]
        runs = try_case(make_case(rules.find(optimizer), case, selection.depth), name, engines)
        for engine in engines:
            yield {"starting": [optimizer, case, engine]}
            yield {"run": next(runs).to_data(), "place": place}
    yield {"done": True}


def main(name: str, selection: str, start: str) -> None:
    faulthandler.enable()
    gc.set_threshold(50_000)  # compiling makes many objects, and each collection walks a whole framework
    # Frameworks print, from C++ too, so the messages get standard output to themselves.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as channel:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        try:
            for message in messages(name, Selection.from_data(json.loads(selection)), float(start)):
                print(json.dumps(message), file=channel, flush=True)
        except UnifiedOptError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
