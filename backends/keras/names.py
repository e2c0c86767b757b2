"""Names for Keras variables that are the same in every build of a model."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from unifiedopt.adapters.math import Tensor

_COUNTER = re.compile(r"_\d+$")


def structural_names(variables: Sequence[Tensor]) -> list[str]:
    """Keras numbers unnamed layers across the whole process, as in `dense_7/kernel`. Here the layers of a kind
    are numbered within their parent instead: `dense`, `dense.1`, `dense.2`. The dot keeps these apart from
    Keras's numbers, so a pattern that was written for those matches nothing instead of the wrong layer."""
    generated = {_letters(kind.__name__) for kind in subclasses(keras.Layer)} | {"variable"}
    siblings: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    names = []
    for variable in variables:
        parts = variable.path.split("/")
        renamed = []
        for depth, part in enumerate(parts):
            stem = _COUNTER.sub("", part)
            if _letters(stem) in generated:
                seen = siblings[(*parts[:depth], stem)]
                if part not in seen:
                    seen.append(part)
                part = f"{stem}.{seen.index(part)}" if seen.index(part) else stem
            renamed.append(part)
        names.append("/".join(renamed))
    return names


def _letters(name: str) -> str:
    return name.replace("_", "").lower()


def subclasses(kind: Any) -> Iterator[Any]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from subclasses(subclass)
