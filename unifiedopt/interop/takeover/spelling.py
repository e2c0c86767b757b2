"""How a framework spells an optimizer's settings. Take-over reads such a spelling, and `diff` writes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from unifiedopt.errors import UnsupportedError
from unifiedopt.optimizer import RULES, Optimizer


def cannot_carry(what: str, why: str) -> UnsupportedError:
    return UnsupportedError(f"cannot take over {what}: {why}")


@dataclass(frozen=True)
class Argument:
    """One native argument. `read` turns its value into our options, and `write` turns our options into it."""

    options: tuple[str, ...]
    read: Callable[[Any], dict[str, Any]]
    write: Callable[[Mapping[str, Any]], Any]
    """Raises LookupError if no value of the argument gives these options."""


def converted(option: str, read: Callable[[Any], Any], write: Callable[[Any], Any]) -> Argument:
    return Argument((option,), lambda value: {option: read(value)}, lambda ours: write(ours[option]))


def renamed(option: str) -> Argument:
    return converted(option, lambda value: value, lambda value: value)


def several(*options: str) -> Argument:
    return Argument(
        options, lambda values: dict(zip(options, values, strict=True)), lambda ours: tuple(ours[o] for o in options)
    )


def words(option: str, meanings: Mapping[Any, Any]) -> Argument:
    """An argument with a few values, of which we know these."""
    spellings = {meaning: word for word, meaning in reversed(list(meanings.items()))}
    return converted(option, meanings.__getitem__, spellings.__getitem__)


def zero_if_none(option: str) -> Argument:
    return converted(option, lambda value: value or 0.0, lambda value: value or None)


@dataclass(frozen=True)
class Native:
    """One of a framework's optimizer classes, in terms of ours."""

    like: str
    """Empty for a class whose formula is the rule's default."""
    path: str
    rule_name: str
    spelled: Mapping[str, str | Argument]
    """By native name. A string is the name of our option."""
    slots: Mapping[str, str] = field(default_factory=dict)
    """Our name for each array of the native state."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Options in which this class departs from `like`."""
    only: Mapping[str, Any] = field(default_factory=dict)
    """Native arguments that we can follow at this one value."""
    required: tuple[str, ...] = ()
    """Native arguments that have no default."""
    equal: tuple[str, ...] = ()
    """Native arguments that are one option here, and so must have one value."""

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def rule(self) -> type[Optimizer]:
        return RULES[self.rule_name]

    @property
    def arguments(self) -> dict[str, Argument]:
        return {name: renamed(a) if isinstance(a, str) else a for name, a in self.spelled.items()}

    def defaults(self) -> dict[str, Any]:
        return self.rule.resolved({"like": self.like or None, **self.fixed})

    def check(self, values: Mapping[str, Any]) -> None:
        for name in filter(values.__contains__, self.only):
            if (value := _plain(values[name])) != self.only[name]:
                why = f"unifiedopt's {self.rule.__name__} has only {name}={self.only[name]!r}"
                raise cannot_carry(f"{self.path}({name}={value!r})", why)
        if len({values.get(name) or 0 for name in self.equal}) > 1:
            call = ", ".join(f"{name}={values.get(name)!r}" for name in self.equal)
            raise cannot_carry(f"{self.path}({call})", f"unifiedopt's {self.rule.__name__} needs these to be equal")

    def read(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Our options for these native values. Names that are not arguments are passed over."""
        self.check(values)
        options = dict(self.fixed)
        arguments = self.arguments
        for name, value in values.items():
            value = _plain(value)
            if name in arguments:
                try:
                    options |= arguments[name].read(value)
                except KeyError:
                    why = f"unifiedopt's {self.rule.__name__} has no such form"
                    raise cannot_carry(f"{self.path}({name}={value!r})", why) from None
        return options

    def write(self, wanted: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The native arguments that come nearest to the `wanted` options, and the options that they really give."""
        call, reached = {}, self.defaults()
        for name, argument in self.arguments.items():
            needed = name in self.required or argument.options == ("learning_rate",)
            if needed or any(wanted[option] != reached[option] for option in argument.options):
                try:
                    call[name] = argument.write(wanted)
                except (LookupError, ZeroDivisionError):
                    continue
                reached |= {option: wanted[option] for option in argument.options}
        return call, reached


def _plain(value: Any) -> Any:
    """Python numbers in place of a framework's scalars."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    value = value.numpy() if hasattr(value, "numpy") and not hasattr(value, "item") else value
    return value.item() if hasattr(value, "item") else value
