"""JSON, with the line of every name."""

import json
import re
from collections.abc import Iterator

from unifiedopt.config.syntax.document import Entries, Node, Place, from_data, not_valid, too_deep

STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"(?P<is_name>\s*+:)?')


def parse(text: str, source: str) -> Node:
    try:
        data = json.loads(text, object_pairs_hook=lambda pairs: Entries(tuple(pairs)))
    except json.JSONDecodeError as error:
        raise not_valid("JSON", error.msg, text, Place(source, error.lineno)) from None
    except RecursionError:
        raise too_deep(Place(source)) from None
    except ValueError:
        raise Place(source).error("not valid JSON: a number has too many digits") from None
    return from_data(data, source, _places_of_names(text, source))


def _places_of_names(text: str, source: str) -> Iterator[Place]:
    """The json module keeps no positions, but it does keep the names in the order of the text."""
    line, counted = 1, 0
    for match in STRING.finditer(text):
        if match["is_name"]:
            line, counted = line + text.count("\n", counted, match.start()), match.start()
            yield Place(source, line)
