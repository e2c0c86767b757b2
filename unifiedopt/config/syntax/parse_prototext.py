"""Protobuf text, read with the protobuf library's tokenizer.

No message class is generated or registered, so this works beside any protobuf version and any copy of
upstream's own descriptors, and every field keeps its line.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from google.protobuf import text_format

from unifiedopt.config.syntax.document import LONGEST_NUMBER, Entries, Node, Place, SizeBudget

CLOSERS = {"{": "}", "<": ">"}
WORDS = {"true": True, "True": True, "t": True, "false": False, "False": False, "f": False}


def parse(text: str, source: str) -> Node:
    parser = _Parser(text, source)
    try:
        return Node(parser.message("", 0, Place(source)), Place(source))
    except text_format.ParseError:
        raise parser.unexpected("a string with a closing quote and valid escapes") from None


class _Parser:
    def __init__(self, text: str, source: str) -> None:
        self.place, self.budget = Place(source, 1), SizeBudget()
        self.tokens: Any = text_format.Tokenizer(self._lines(text))

    def _lines(self, text: str) -> Iterator[str]:
        """The tokenizer pulls a line when it needs one, so `place` is that of its current token."""
        for number, line in enumerate(text.split("\n"), 1):
            if line:
                self.place = Place(self.place.source, number)
                yield line

    def unexpected(self, wanted: str) -> Exception:
        found = repr(self.tokens.token[:40]) if self.tokens.token else "the end of the file"
        return self.place.error(
            f"expected {wanted}, got {found} (read as protobuf text; YAML and JSON files need their suffix)"
        )

    def message(self, closer: str, depth: int, opened: Place) -> Entries:
        pairs = []
        while not self.tokens.LookingAt(closer):
            if self.tokens.AtEnd():
                raise opened.error(f"the section that starts here has no closing {closer!r}")
            place, name = self.place, self._name()
            if not self.tokens.TryConsume(":") and self.tokens.token not in (*CLOSERS, "["):
                raise self.unexpected(f"':' or '{{' after {name[:40]!r}")
            pairs.append((name, self._list(place, depth + 1) or self._value(place, depth + 1)))
            if not self.tokens.TryConsume(","):
                self.tokens.TryConsume(";")
        return Entries(tuple(pairs))

    def _name(self) -> str:
        if not self.tokens.TryConsume("["):
            return self._word("a field name")
        parts = []  # of an extension's dotted name
        while not self.tokens.TryConsume("]"):
            self.budget.spend(self.place, 0)
            parts.append(self._take() if self.tokens.token in (".", "/") else self._word("']'"))
        return f"[{''.join(parts)}]"

    def _list(self, place: Place, depth: int) -> Node | None:
        if not self.tokens.TryConsume("["):
            return None
        self.budget.spend(place, depth)
        items: list[Node] = []
        while not self.tokens.TryConsume("]"):
            if items and not self.tokens.TryConsume(","):
                raise self.unexpected("',' or ']'")
            items.append(self._value(self.place, depth))
        return Node(items, place)

    def _value(self, place: Place, depth: int) -> Node:
        self.budget.spend(place, depth)
        token = self.tokens.token
        if token in CLOSERS:
            self.tokens.NextToken()
            entries = self.message(CLOSERS[token], depth, place)
            self.tokens.NextToken()
            return Node(entries, place)
        if token.startswith(("'", '"')):
            return Node(self.tokens.ConsumeByteString().decode(errors="replace"), place)
        return Node(_scalar(self._word("a value")), place)

    def _word(self, wanted: str) -> str:
        token = self.tokens.token
        if not token.isascii() or not (token[:1].isalnum() or len(token) > 1) or token[0] in "'\"":
            raise self.unexpected(wanted)
        return self._take()

    def _take(self) -> str:
        token: str = self.tokens.token
        self.tokens.NextToken()
        return token


def _scalar(word: str) -> Any:
    if word in WORDS:
        return WORDS[word]
    if len(word) <= LONGEST_NUMBER:
        with contextlib.suppress(ValueError):
            return text_format.ParseInteger(word, is_signed=True, is_long=True)
        with contextlib.suppress(ValueError):
            return text_format.ParseFloat(word)
    return word
