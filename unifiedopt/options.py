"""An option is declared once, and its check, help text, signature and config entry follow from that."""

import ast
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, dataclass_transform

import numpy as np

from unifiedopt.errors import InvalidTypeError, InvalidValueError, nearest

Check = Callable[[str, Any], Any]
"""Takes an option's name and a value. Returns the value in its plain form, or raises."""

NO_WEIGHTS = (
    "pass the weights to gradient() and apply_gradients() instead. For torch's signature, as in "
    "AdamW(params, lr=...), use unifiedopt.dropin.torch"
)
OTHER_SPELLINGS = {
    "lr": "learning_rate",
    "eps": "epsilon",
    "betas": "beta_1 beta_2",
    "beta1": "beta_1",
    "beta2": "beta_2",
    "b1": "beta_1",
    "b2": "beta_2",
    "b3": "beta_3",
    "beta3": "beta_3",
    "use_bias_correction": "bias_correction",
    "decouple": "weight_decay_mode",
    "max_precond_dim": "max_precondition_dim",
    "caution": "cautious",
    "alpha": "rho",
    "decay": "rho",
    "use_nesterov": "nesterov",
    "initial_accumulator": "initial_accumulator_value",
    "lr_power": "learning_rate_power",
    "l1_regularization_strength": "l1",
    "l2_regularization_strength": "l2",
    "l2_shrinkage_regularization_strength": "l2_shrinkage",
    "eeta": "trust_coefficient",
    "lars_coeff": "trust_coefficient",
    "wd": "weight_decay",
    "weight_decay_rate": "weight_decay",
    "lars_weight_decay": "weight_decay",
    "clipnorm": "clip_norm",
    "clipvalue": "clip_value",
    "global_clipnorm": "global_clip_norm",
    "grad_clip": "clip_value clip_norm global_clip_norm",
    "gradient_accumulation_steps": "accumulate_steps",
    "ema_momentum": "ema_decay",
    "use_ema": "ema_decay",
    "etas": "eta_minus eta_plus",
    "step_sizes": "min_step_size max_step_size",
    "lazy_mode": "sparse_update",
    "fused": "engine",
    "foreach": "engine",
}


@dataclass(frozen=True)
class Number:
    """Accepts a finite real number in a range."""

    wanted: str
    holds: Callable[[float], bool]
    whole: bool = False

    def __call__(self, name: str, value: Any) -> float:
        kind = numbers.Integral if self.whole else numbers.Real
        if type(value) is not float or self.whole:  # floats skip the slow test: schedulers set one every step
            if is_traced(value) and value.shape == () and not self.whole:
                try:
                    value = float(value)
                except TypeError:  # traced, as in a sweep under jax.vmap, so it has no value to check
                    return value  # type: ignore[no-any-return]
            if isinstance(value, bool) or not isinstance(value, kind):
                raise InvalidTypeError(f"{name} must be {self.wanted}, got {value!r}")
            if isinstance(value, int) and value.bit_length() > 1023:
                raise InvalidValueError(f"{name} must be {self.wanted}, got one too large for a float")
            value = int(value) if self.whole else float(value)  # type: ignore[call-overload]
        if not (math.isfinite(value) and self.holds(value)):
            raise InvalidValueError(f"{name} must be {self.wanted}, got {value!r}")
        return value  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Choice:
    """Accepts one of a few words."""

    words: tuple[str, ...]

    def __call__(self, name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in self.words:
            raise InvalidValueError(f"{name} must be one of {', '.join(map(repr, self.words))}, got {value!r}")
        return value


FINITE = Number("a finite number", lambda x: True)
NON_NEGATIVE = Number("a finite number >= 0", lambda x: x >= 0)
NON_POSITIVE = Number("a finite number <= 0", lambda x: x <= 0)
POSITIVE = Number("a finite number > 0", lambda x: x > 0)
BELOW_ONE = Number("a number in [0, 1)", lambda x: 0 <= x < 1)
UP_TO_ONE = Number("a number in [0, 1]", lambda x: 0 <= x <= 1)
COUNT = Number("an integer >= 0", lambda x: x >= 0, whole=True)
POSITIVE_COUNT = Number("an integer >= 1", lambda x: x >= 1, whole=True)


def is_traced(value: Any) -> bool:
    """Whether an option holds a JAX value in place of a number."""
    return hasattr(value, "aval")


def is_same(a: Any, b: Any) -> bool:
    return a is b or (not is_traced(a) and not is_traced(b) and bool(a == b))


def one_of(*words: str) -> Choice:
    return Choice(words)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidTypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


@dataclass
class Option:
    """One argument of an optimizer, and the attribute that reads and sets it afterwards."""

    default: Any
    check: Check
    doc: str
    kw_only: bool = False
    static: bool = False
    """The rule branches on the value itself, so each value gets its own kernel."""
    spans_groups: bool = False
    """There is one value for the whole optimizer, which a group cannot override."""
    native: bool = True
    """False: most kernels are not told of it, and run only at its default. A backend lists its exceptions."""
    routes: bool = False
    """Only the rule's `route` reads it. If it is a tuple, it holds patterns, or pairs of a pattern and a value."""
    name: str = ""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: "Configurable | None", owner: type) -> Any:
        return self if instance is None else instance._values[self.name]

    def __set__(self, instance: "Configurable", value: Any) -> None:
        instance._set_option(self.name, self.check(self.name, value))


def option(check: Check, doc: str, *, default: Any, kw_only: bool = False, **traits: bool) -> Any:
    """Declare an option in a class body. `traits` are the other flags of `Option`."""
    return Option(default, check, doc, kw_only, **traits)  # type: ignore[arg-type]


def same_as(owner: "type[Configurable]", name: str, *, default: Any, kw_only: bool = False) -> Any:
    """Declare an option with the check and the meaning that it has in `owner`."""
    return replace(owner.options[name], default=default, kw_only=kw_only)


@dataclass_transform(field_specifiers=(option, same_as), eq_default=False)
class Configurable:
    """Collects the options that a class and its bases declare, in the order of its arguments."""

    options: ClassVar[dict[str, Option]] = {}
    synonyms: ClassVar[dict[str, str]] = {}
    """Other names under which the constructor accepts an option."""
    _given: dict[str, Any]
    _values: dict[str, Any]
    _in_group = False

    def __init_subclass__(cls) -> None:
        declared = {name: value for name, value in vars(cls).items() if isinstance(value, Option)}
        # A keyword option that is declared again takes its new place; a positional one keeps its old one.
        inherited = {name: o for name, o in cls.options.items() if not (o.kw_only and name in declared)}
        cls.options = dict(sorted((inherited | declared).items(), key=lambda item: item[1].kw_only))
        kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        cls.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [inspect.Parameter(name, kinds[o.kw_only], default=o.default) for name, o in cls.options.items()]
        )

    @property
    def given(self) -> dict[str, Any]:
        """The options that were passed or set explicitly."""
        return dict(self._given)

    def settings(self) -> dict[str, Any]:
        """The value of every option."""
        return dict(self._values)

    def _set_option(self, name: str, value: Any) -> None:
        raise NotImplementedError

    @classmethod
    def checked(cls, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of a call by name, each in its plain form."""
        positional = positional_options(cls)
        if args and (hasattr(args[0], "parameters") or isinstance(args[0], Iterator | list | tuple | dict)):
            raise InvalidTypeError(f"learning_rate got a model, weights or a list; {NO_WEIGHTS}")
        if len(args) > len(positional):
            raise InvalidTypeError(
                f"{cls.__name__} takes at most {len(positional)} positional arguments "
                f"({', '.join(positional)}), got {len(args)}"
            )
        given = dict(zip(positional, args))
        for spelling, value in kwargs.items():
            name = cls.synonyms.get(spelling, spelling)
            if name not in cls.options:
                raise InvalidTypeError(cls.unknown_option(name))
            if name in given:
                raise InvalidTypeError(f"{cls.__name__} got two values for {name}")
            given[name] = value
        return {name: cls.options[name].check(name, value) for name, value in given.items()}

    @classmethod
    def unknown_option(cls, name: str) -> str:
        """The message for a name that is not an option, with our spelling of it."""
        problem = f"{cls.__name__} has no option {name!r}"
        if name in ("params", "parameters"):
            return f"{problem}: {NO_WEIGHTS}"
        ours = [word for word in OTHER_SPELLINGS.get(name, "").split() if word in cls.options]
        if advice := " and ".join(ours) or nearest(name, cls.options):
            return f"{problem}; use {advice}"
        return f"{problem}; its options are {', '.join(cls.options)}"


def positional_options(owner: type[Configurable]) -> list[str]:
    return [name for name, declared in owner.options.items() if not declared.kw_only]


def parse_assignments(words: Iterable[str]) -> dict[str, Any]:
    """Read `name=value` words from a command line. A value is a Python literal, or else plain text."""
    settings = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not (name and equals):
            raise InvalidValueError(f"a setting is written name=value, got {word!r}")
        try:
            settings[name] = ast.literal_eval(text.title() if text in ("true", "false", "none") else text)
        except (ValueError, SyntaxError, TypeError):
            settings[name] = text
    return settings
