"""The arithmetic around a rule, written once for every engine.

The order is: decode, accumulate, scale, clip by value, clip by norm, clip by global norm, decay, the rule, caution,
average, encode. `clip_after_decay` moves an l2 decay in front of the clipping.

A *stage* takes a namespace, one weight's arrays by name and the hyperparameters, and returns the arrays that
it changes. Beside the rule's slots these are "weight", "gradient", "global_norm", "present" (which rows have
a gradient), and the stages' own slots: the float32 value of a half-precision weight, its moving average, and the
mean of its gradients so far.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.errors import InvalidValueError
from unifiedopt.program import compact
from unifiedopt.program.slots import ACCUMULATED, AVERAGE, MASTER, NORMS, compact_dtype

Arrays: TypeAlias = Mapping[str, Tensor]
Stage: TypeAlias = Callable[[Namespace, Arrays, "Hyper"], dict[str, Tensor]]
LEAST_AGREEMENT = 1e-3
"""A cautious step is divided by the share of its values that it keeps, but by no less than this."""


class Hyper(SimpleNamespace):
    """The `h` of a rule: every option by name, as it applies to this weight, and the following.

    lr, t                  the rate, and the number of this update, from 1
    shape, dtype           the weight's shape (if the rule `uses_shape`), and the dtype of the arithmetic
    on_accelerator         where the weight is, if the rule `uses_shape`
    adapts                 whether the weight gets a trust ratio
    weight_before_decay, gradient_before_decay
    decay                  what the decay has taken from the weight
    decaying_weight        the weight, with 0 in the rows that a lazy decay spares

    The rule's running numbers and totals are there by their names.
    A rule that has a trust ratio sets `trust_ratio`, for `track_norms`.
    A rule may branch on words, flags, integers, options declared `static`, and on whether a number is 0.
    Stages also read: rule, step (updates done), stored_dtype, form and averages. Under a trace, tensors say whether
    the update `applies` (otherwise None), whether the gradient `is_valid`, and whether it `closes` its window.
    """


def accumulate(xp: Namespace, arrays: Arrays, h: Hyper) -> dict[str, Tensor]:
    """All that a call does before the last of its window."""
    return {ACCUMULATED: _accumulated(xp, arrays, h)}


def measure(xp: Namespace, arrays: Arrays, h: Hyper) -> dict[str, Tensor]:
    """This weight's part of the global norm."""
    return {"norm": xp.norm(_clipped_alone(xp, arrays, h))}


def totals(xp: Namespace, arrays: Arrays, h: Hyper) -> dict[str, Tensor]:
    """This weight's part of each of the rule's sums over all weights."""
    old = _decoded(xp, arrays, h)
    arrays = ChainMap({"global_norm": vars(h).get("global_norm")}, arrays)  # type: ignore[arg-type]
    weight, gradient = old.pop("weight"), _for_rule(xp, full_precision(xp, arrays, h), arrays, h)[1]
    state = SimpleNamespace(**old)
    return {name: xp.sum(term(xp, weight, gradient, state, h)) for name, term in h.rule.totals(h).items()}


def update(xp: Namespace, arrays: Arrays, h: Hyper) -> dict[str, Tensor]:
    """The whole step."""
    slots, old = h.rule.slots(h), _decoded(xp, arrays, h)
    stored = {name: compact_dtype(slot, h.state_bits) for name, slot in slots.items()}
    by_row = ["weight", *(name for name, slot in slots.items() if slot.has_rows_of(h.shape))]
    seen, own = old, xp
    if h.form == "masked" and not h.rule.uses_shape:  # so that norms and sums span the present rows alone
        seen = old | {name: xp.where(arrays["present"], old[name], 0.0) for name in by_row}
        own = _OverPresentRows(xp, arrays["present"])

    state = SimpleNamespace(**{name: seen[name] for name in slots})
    weight, gradient = _for_rule(xp, seen["weight"], arrays, h)
    new = {"weight": h.rule.update(own, weight, gradient, state, h)} | vars(state)
    if not (_is_array(new["weight"]) or hasattr(new["weight"], "shape")):
        raise InvalidValueError(f"{h.rule.__name__}.update must return the new weight, got {new['weight']!r}")
    if h.cautious:
        over_rows = _OverPresentRows(xp, arrays["present"]) if h.form == "masked" else xp
        new["weight"] = weight + _cautious(over_rows, xp.change(new["weight"], weight), gradient)
    if undeclared := sorted(vars(state).keys() - slots.keys()):
        raise InvalidValueError(f"{h.rule.__name__}.update sets s.{undeclared[0]}, which its slots() does not declare")

    if h.form == "masked":
        new |= {name: xp.where(arrays["present"], new[name], old[name]) for name in by_row}
    if h.track_norms:
        measured = _scaled(xp, arrays, h), new["weight"] - old["weight"], new["weight"]
        *_, size = norms = list(map(xp.norm, measured))
        new |= dict(zip(NORMS, (*norms, vars(h).get("trust_ratio", filled_like(xp, size, 1.0)))))
    if h.averages:
        new[AVERAGE] = _averaged(xp, arrays[AVERAGE], new["weight"], h)
    for name in filter(stored.get, stored):
        value = new[name] if _is_array(new[name]) else filled_like(xp, old[name], new[name])
        new |= compact.encoded(xp, name, value, stored[name], compact.noise(xp, arrays["gradient"], h.t, h.dtype))
    if h.stored_dtype != h.dtype and h.state_bits < 32:
        new["weight"], new[MASTER] = compact.split(xp, new["weight"], h.stored_dtype)
    elif h.stored_dtype != h.dtype:
        new |= {MASTER: new["weight"], "weight": xp.cast(new["weight"], h.stored_dtype)}
    return _if_applied(xp, new, arrays, h) | _left_accumulated(xp, arrays, h)


def weight_change(xp: Namespace, arrays: Arrays, h: Hyper) -> dict[str, Tensor]:
    """`update`, with the weight's change in place of the weight, for interfaces that add it themselves.

    A rule that reads the weight nowhere else then does not need it.
    """
    new = update(xp, arrays, h)
    return new | {"weight": xp.change(new["weight"], arrays["weight"])}


def evaluation_weight(xp: Namespace, arrays: Arrays, h: Hyper) -> Tensor:
    """For a rule that trains at one point and is evaluated at another."""
    state = _decoded(xp, arrays, h)
    return h.rule.evaluation(xp, state.pop("weight"), SimpleNamespace(**state), h)


def prepare(xp: Namespace, arrays: Arrays, h: Hyper) -> dict[str, Tensor]:
    """What comes before the rule, for a native kernel that does the rule itself."""
    weight, gradient = _for_rule(xp, arrays["weight"], arrays, h)
    return {n: value for n, value in (("weight", weight), ("gradient", gradient)) if value is not arrays[n]}


def average(xp: Namespace, arrays: Arrays, h: Hyper) -> dict[str, Tensor]:
    """The moving average alone: after a native kernel or an update of some rows, or of what has no gradient."""
    old, weight = arrays[AVERAGE], full_precision(xp, arrays, h)
    # A model's constants may be infinite, as in an attention mask.
    return _if_applied(xp, {AVERAGE: xp.where(old == weight, old, _averaged(xp, old, weight, h))}, arrays, h)


def filled_like(xp: Namespace, array: Tensor, value: Tensor) -> Tensor:
    """`value` in the shape of `array`. Nothing is less than itself, so every engine has this operation already."""
    return xp.where(array < array, array, value)


def _is_array(value: Tensor) -> bool:
    """A rule may set a slot to one number."""
    return bool(getattr(value, "is_array", None) or getattr(value, "shape", ()))


class _OverPresentRows:
    """A namespace whose sums over a whole weight leave out the rows that have no gradient."""

    def __init__(self, xp: Namespace, present: Tensor) -> None:
        self._xp, self._present = xp, present

    def __getattr__(self, name: str) -> Any:
        return getattr(self._xp, name)

    def sum(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        if axis is None and _is_array(x):
            return self._xp.sum(self._xp.where(self._present, 1.0 * x, 0.0))
        return self._xp.sum(x, axis, keepdims=keepdims)

    def mean(self, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        if axis is None and _is_array(x):
            return self.sum(x) / self._xp.maximum(self.sum(filled_like(self._xp, 1.0 * x, 1.0)), 1.0)
        return self._xp.mean(x, axis, keepdims=keepdims)


def _decoded(xp: Namespace, arrays: Arrays, h: Hyper) -> dict[str, Tensor]:
    """The weight and the rule's slots, in the dtype of the arithmetic."""
    stored = {name: compact_dtype(slot, h.state_bits) for name, slot in h.rule.slots(h).items()}
    weight = full_precision(xp, arrays, h)
    return {"weight": weight} | {name: compact.decoded(xp, arrays, name, own, h.dtype) for name, own in stored.items()}


def _for_rule(xp: Namespace, weight: Tensor, arrays: Arrays, h: Hyper) -> tuple[Tensor, Tensor]:
    """The weight and the gradient after clipping and decay. This completes `h`."""
    clipped = _clipped(xp, arrays, h)
    h.lr, h.weight_before_decay, h.decay = h.rule.rate(xp, h), weight, 0.0
    h.gradient_before_decay = clipped - _early_decay(xp, arrays, h) if _decays_early(h) else clipped
    decayed = _decayed(xp, weight, clipped, arrays, h)
    h.decaying_weight = _decaying(xp, weight, arrays, h)
    return decayed


def _cautious(xp: Namespace, change: Tensor, gradient: Tensor) -> Tensor:
    """Liang et al. (2024), Cautious Optimizers: only the values that go down the gradient move."""
    agrees = xp.where(change * gradient < 0, 1.0, 0.0)
    return agrees * change / xp.maximum(xp.mean(agrees), LEAST_AGREEMENT)


def _decays_early(h: Hyper) -> bool:
    """Whether the decay is part of what is clipped and measured, which then depends on the weight."""
    return bool(h.clip_after_decay and h.weight_decay_mode == "l2" and h.rule.decay_strength(h))


def _early_decay(xp: Namespace, arrays: Arrays, h: Hyper) -> Tensor:
    return h.rule.decay_strength(h) * _decaying(xp, full_precision(xp, arrays, h), arrays, h)


def full_precision(xp: Namespace, arrays: Arrays, h: Hyper) -> Tensor:
    weight = arrays["weight"]
    if h.stored_dtype == h.dtype:
        return weight
    if h.state_bits < 32:
        return compact.joined(xp, weight, arrays[MASTER], h.stored_dtype)
    # Where the master no longer rounds to the weight, the user has edited the weight, and that holds.
    unedited = xp.identical(xp.cast(arrays[MASTER], h.stored_dtype), weight)
    return xp.where(unedited, arrays[MASTER], xp.cast(weight, h.dtype))


def _accumulated(xp: Namespace, arrays: Arrays, h: Hyper) -> Tensor:
    g = arrays["gradient"] if h.stored_dtype == h.dtype else xp.cast(arrays["gradient"], h.dtype)
    if (unscale := vars(h).get("unscale")) is not None:  # a loss scale can change within a window
        g = unscale * g
    return arrays[ACCUMULATED] + 1 / h.accumulate_steps * g if h.accumulate_steps > 1 else g


def _left_accumulated(xp: Namespace, arrays: Arrays, h: Hyper) -> dict[str, Tensor]:
    """An update empties the accumulator. A traced step serves every call of a window, so there it may not."""
    if h.accumulate_steps == 1:
        return {}
    old = arrays[ACCUMULATED]
    if h.applies is None:
        return {ACCUMULATED: filled_like(xp, old, 0.0)}
    return {ACCUMULATED: xp.where(h.is_valid, xp.where(h.closes, 0.0, _accumulated(xp, arrays, h)), old)}


def _scaled(xp: Namespace, arrays: Arrays, h: Hyper) -> Tensor:
    g = _accumulated(xp, arrays, h)
    return g if h.gradient_scale is None else h.gradient_scale * g


def _clipped_alone(xp: Namespace, arrays: Arrays, h: Hyper) -> Tensor:
    g = _scaled(xp, arrays, h)
    is_range = isinstance(h.clip_value, tuple)
    if _decays_early(h):
        g = g + _early_decay(xp, arrays, h)
    if h.clip_value is not None:
        low, high = h.clip_value if is_range else (-h.clip_value, h.clip_value)
        limited = xp.minimum(xp.maximum(g, low), high)
        # Clipping must not hide an overflow from the test that is there to catch it.
        g = xp.where(xp.abs(g) < float("inf"), limited, g) if h.skip_nonfinite else limited
    if h.form == "masked" and (is_range or _decays_early(h)):  # both can fill the absent rows, which no norm spans
        g = xp.where(arrays["present"], g, 0.0)
    if h.clip_norm is not None:
        g = h.clip_norm / xp.maximum(xp.norm(g), h.clip_norm) * g
    return g


def _clipped(xp: Namespace, arrays: Arrays, h: Hyper) -> Tensor:
    g = _clipped_alone(xp, arrays, h)
    if h.global_clip_norm is None:
        return g
    return h.global_clip_norm / xp.maximum(arrays["global_norm"], h.global_clip_norm) * g


def _decaying(xp: Namespace, w: Tensor, arrays: Arrays, h: Hyper) -> Tensor:
    return xp.where(arrays["present"], w, 0.0) if h.form == "masked_decay" else w


def _decayed(xp: Namespace, w: Tensor, g: Tensor, arrays: Arrays, h: Hyper) -> tuple[Tensor, Tensor]:
    strength = h.rule.decay_strength(h)
    if not strength or h.weight_decay_mode == "direction" or _decays_early(h):
        return w, g
    decaying = _decaying(xp, w, arrays, h)
    if h.weight_decay_mode == "l2":
        return w, g + strength * decaying
    # Not (1 − ηλ)w: float32 rounds that factor so coarsely that a weak decay would be lost.
    h.decay = (h.lr * strength if h.weight_decay_mode == "decoupled" else strength) * decaying
    return w - h.decay, g


def _averaged(xp: Namespace, old: Tensor, weight: Tensor, h: Hyper) -> Tensor:
    k = h.step + 1 - h.ema_start_step
    decay = h.ema_decay
    if h.ema_warmup:
        decay = xp.minimum(decay, (1 + k) / (10 + xp.maximum(k, 0.0)))
    if h.ema_start_step:
        decay = xp.where(k < 0, 0.0, decay)
    return old + (1 - decay) * (weight - old)


def _if_applied(xp: Namespace, new: dict[str, Tensor], arrays: Arrays, h: Hyper) -> dict[str, Tensor]:
    if h.applies is None:
        return new
    return {name: xp.where(h.applies, value, arrays[name]) for name, value in new.items()}
