"""JSON, with the line of every name."""

import json
import re
from collections.abc import Iterator
from typing import Any

from unifiedopt.config.syntax.document import Entries, Node, Place, SizeBudget, not_valid, too_deep

STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"(?P<is_name>\s*+:)?')


def parse(text: str, source: str) -> Node:
    try:
        data = json.loads(text, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise not_valid("JSON", error.msg, text, Place(source, error.lineno)) from None
    except RecursionError:
        raise too_deep(Place(source)) from None
    except ValueError:
        raise Place(source).error("not valid JSON: a number has too many digits") from None
    budget, places = SizeBudget(), _places_of_names(text, source)

    def build(value: Any, place: Place, depth: int) -> Node:
        budget.spend(place, depth)
        if isinstance(value, tuple):
            value = Entries(tuple((name, build(item, next(places), depth + 1)) for name, item in value))
        elif isinstance(value, list):
            value = [build(item, place, depth + 1) for item in value]
        return Node(value, place)

    return build(data, Place(source), 0)


def _places_of_names(text: str, source: str) -> Iterator[Place]:
    """The json module keeps no positions, but it does keep the names in the order of the text."""
    line, counted = 1, 0
    for match in STRING.finditer(text):
        if match["is_name"]:
            line, counted = line + text.count("\n", counted, match.start()), match.start()
            yield Place(source, line)
