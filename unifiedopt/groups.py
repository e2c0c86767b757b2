"""Groups: weights, picked by name, that are trained differently from the rest."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.options import NON_NEGATIVE, Configurable, flag, is_same
from unifiedopt.patterns import Pattern, Patterns, check_patterns, matches

Optimizer: TypeAlias = Any
"""A `uo.Optimizer`, which has groups and so is defined after them."""

INHERITED_BY_OWN_OPTIMIZER = ("gradient_scale", "clip_value", "clip_norm", "lazy")
"""These describe the gradients, not the rule, so they also reach a group that has its own optimizer."""


class Group:
    """The weights whose names match `match`. A weight belongs to the first group that matches it.

    `options` override the optimizer's for these weights. A `learning_rate` among them is absolute, and
    `learning_rate_multiplier` scales whichever rate applies. `optimizer` gives the group another rule, with
    that optimizer's settings as they are now. A `frozen` group is left alone.
    """

    match: tuple[Pattern, ...]
    optimizer: Optimizer | None
    frozen: bool
    learning_rate_multiplier: float
    _options: dict[str, Any]

    def __init__(
        self,
        match: Patterns,
        optimizer: Optimizer | None = None,
        *,
        frozen: bool = False,
        learning_rate_multiplier: float = 1.0,
        **options: Any,
    ) -> None:
        vars(self).update(
            match=check_patterns("match", match),
            frozen=flag("frozen", frozen),
            learning_rate_multiplier=NON_NEGATIVE("learning_rate_multiplier", learning_rate_multiplier),
            _options=options,
        )
        if not self.match:
            raise InvalidValueError("a group needs at least one pattern to match")
        if optimizer is not None and not isinstance(optimizer, Configurable):
            raise InvalidTypeError(f"a group's optimizer must be one such as uo.Adam(), got {optimizer!r}")
        if self.frozen and (optimizer or options or learning_rate_multiplier != 1):
            raise InvalidValueError("a frozen group is not trained, so it takes no optimizer, rate or options")
        own = vars(self)["optimizer"] = optimizer and type(optimizer)(**optimizer.given)
        if own:
            own._in_group = True

    def __setattr__(self, name: str, value: Any) -> None:
        raise edit_in_place(name)

    @property
    def options(self) -> Mapping[str, Any]:
        return MappingProxyType(self._options)

    def replace(self, **changes: Any) -> "Group":
        return Group(**(self.arguments() | changes))

    def arguments(self) -> dict[str, Any]:
        """The arguments that make this group, without those at their default."""
        defaults = {"optimizer": None, "frozen": False, "learning_rate_multiplier": 1.0}
        changed = {name: vars(self)[name] for name in defaults if not is_same(vars(self)[name], defaults[name])}
        return {"match": self.match, **changed, **self._options}

    def resolve(self, parent: Optimizer) -> tuple[type[Optimizer], dict[str, Any]]:
        """The rule and the value of every option for this group's weights."""
        base = self.optimizer or parent
        rule = type(base)
        overrides = rule.checked((), self._options)
        own = self.optimizer.given if self.optimizer else {}
        for name, value in (own | overrides).items():
            declared = rule.options[name]
            if declared.spans_groups and (name in overrides or not is_same(value, declared.default)):
                raise InvalidValueError(f"{name} spans all groups: set it on the optimizer that holds them")
        shared = {
            name: value
            for name, value in parent.settings().items()
            if parent.options[name].spans_groups or (name in INHERITED_BY_OWN_OPTIMIZER and name not in own)
        }
        return rule, rule.resolved(base.given | overrides) | shared | overrides

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self._identity() == other._identity()

    def _identity(self) -> dict[str, Any]:
        return self.arguments() | {"optimizer": self.optimizer and (type(self.optimizer), self.optimizer.settings())}

    def __repr__(self) -> str:
        return f"Group({', '.join(f'{name}={value!r}' for name, value in self.arguments().items())})"


def edit_in_place(name: str) -> InvalidTypeError:
    """The optimizer that holds the group would not hear of it."""
    return InvalidTypeError(f"a group cannot be edited in place; use opt.set_group(index, {name}=...)")


def first_match(groups: Sequence[Group], name: str) -> int:
    """The index of the group of the weight `name`; one past the last if it is in none."""
    return next((index for index, group in enumerate(groups) if matches(group.match, name)), len(groups))


def check_groups(name: str, value: Any) -> tuple[Group, ...]:
    groups = () if value is None else value if isinstance(value, list | tuple) else (value,)
    for group in groups:
        if not (isinstance(group, Group) or (isinstance(group, Mapping) and "match" in group)):
            raise InvalidTypeError(
                f"{name} must be a list of uo.Group(match, ...), or of dicts with a 'match' key, got {group!r}"
            )
    return tuple(group if isinstance(group, Group) else Group(**group) for group in groups)
