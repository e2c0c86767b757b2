"""Reading an optax transformation and its state: each weight's stages are recognised as one of our rules."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from unifiedopt.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from unifiedopt.interop.takeover.natives import NATIVES
from unifiedopt.interop.takeover.snapshot import Handover, Snapshot, Trained
from unifiedopt.interop.takeover.spelling import cannot_carry
from unifiedopt.program.slots import ACCUMULATED
from unifiedopt.weights.tree import Tree, flatten

from . import nnx_values
from .rates import schedule_from
from .stages import CHOICE_BY_FUNCTION, Stage, opened, unpack

RULE_STAGES = {
    "scale_by_rss": "adagrad",
    "scale_by_adadelta": "adadelta",
    "scale_by_rms": "rmsprop",
    "scale_by_stddev": "rmsprop",
    "scale_by_adam": "adam",
    "scale_by_amsgrad": "amsgrad",
    "scale_by_adamax": "adamax",
    "scale_by_radam": "radam",
    "scale_by_lion": "lion",
    "scale_by_factored_rms": "adafactor",
    "scale_by_muon": "muon",
    "scale_by_trust_ratio": "lars",
}
HARMLESS = ("mu_dtype", "smooth_beta", "decay_rate_fn", "ro_inf", "_radam_update", "_to_state", "nesterov")
"""Values in a stage's closure that are no settings, or are read apart."""
TIED = "this transformation is tied to its weights; pass uo.from_native(transformation, weights, state=state)"


def snapshot(handover: Handover) -> Snapshot | None:
    tx, tree, state = handover.optimizer, handover.tree, handover.state
    nnx = sys.modules.get("flax.nnx")
    holder = tx if nnx and isinstance(tx, nnx.Optimizer) else None
    if nnx and holder:
        handover.takes("Flax")
        tx, state = holder.tx, nnx_values.pure(holder.opt_state)
        if tree is None and not handover.settings_only:
            raise InvalidTypeError("an nnx.Optimizer does not hold its model; pass from_native(optimizer, model)")
    if not isinstance(tx, optax.GradientTransformation | optax.MultiSteps):
        return None
    handover.takes("optax", "state")
    if handover.settings_only:
        tree = flatten({"weight": jnp.zeros((2, 2))})
        state = _trial_state(tx, tree)
    if tree is None or state is None:
        raise InvalidTypeError("an optax transformation needs both: from_native(transformation, weights, state=state)")
    if tree.backend().name != "jax":
        raise InvalidTypeError(f"weights must be JAX arrays, got {tree.backend().name} ones")
    for positions in _nnx_positions(nnx, holder, tree) if holder and not handover.settings_only else _positions(tree):
        params = jax.tree.map(tree.leaves.__getitem__, positions)
        if jax.tree.structure(jax.eval_shape(tx.init, params)) == jax.tree.structure(state):
            break
    else:
        raise InvalidValueError("state is not what this transformation keeps for these weights")

    layout, order = jax.tree.structure(positions), jax.tree.leaves(positions)
    flattened: dict[int, dict[int, Any]] = {}

    def by_position(arrays: Any) -> dict[int, Any]:
        if id(arrays) not in flattened:
            flattened[id(arrays)] = dict(zip(order, layout.flatten_up_to(arrays)))
        return flattened[id(arrays)]

    window, outer = _window(tx), state
    if window:
        tx, state = tx.update.__self__.inner_opt, outer.inner_opt_state
    stages = list(unpack(tx.init, tx.update, state, params, positions))
    if handover.settings_only and any(stage.name == CHOICE_BY_FUNCTION for stage in stages):
        raise InvalidValueError(TIED)
    counts = {int(s.state.count) for s in stages if "count" in getattr(s.state, "_fields", ())}
    counts |= {int(outer.gradient_step)} if window else set()
    counts |= {int(holder.step[...]) // (window or 1)} if holder and not counts else set()
    if len(counts) > 1:
        raise cannot_carry("this state", f"its stages have counted different numbers of steps, {sorted(counts)}")
    pending = int(outer.mini_step) if window else 0

    trained, seen = [], set(order)
    for position, weight in enumerate(tree.leaves):
        recogniser = _Recogniser(stages, position, by_position)
        item = recogniser.read(weight, tree.names[position]) if position in seen else recogniser.frozen
        item.options["accumulate_steps"] = window or 1
        if pending and position in seen:
            item.slots[ACCUMULATED] = by_position(outer.acc_grads)[position] * (pending / window)
        trained.append(item)
    if handover.learning_rate is not None:
        _replace_rate([item for item in trained if item.weight is not None], handover.learning_rate)
    _check_global_norm(stages, {position for position, item in enumerate(trained) if item.weight is not None})
    return Snapshot(tree, trained, max(counts, default=0), pending, counted=bool(counts))


def _positions(tree: Tree) -> Iterator[Any]:
    """What the transformation may have been given, with each weight's position in its place."""
    nested = tree.nested(list(np.arange(len(tree.leaves))))
    positions = jax.tree.map(lambda leaf: int(leaf) if isinstance(leaf, np.integer) else None, nested)
    yield positions
    if tree.members and isinstance(positions, Mapping) and "params" in positions:  # Linen's variables
        yield positions["params"]


def _nnx_positions(nnx: Any, optimizer: Any, tree: Tree) -> Iterator[Any]:
    known = {name.removesuffix("/value"): position for position, name in enumerate(tree.names)}

    def position(path: Any, _: Any) -> int:
        if (name := jax.tree_util.keystr(path, simple=True, separator="/")) not in known:
            raise cannot_carry(f"the training of {name!r}", "unifiedopt trains only an nnx.Param")
        return known[name]

    yield jax.tree_util.tree_map_with_path(position, nnx_values.pure(nnx.state(tree.source, optimizer.wrt)))


def _trial_state(tx: Any, tree: Tree) -> Any:
    try:
        return tx.init(tree.source)
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidValueError(TIED) from error


def _window(tx: Any) -> int:
    """The number of calls that MultiSteps joins, or 0 for any other transformation."""
    steps = getattr(tx.update, "__self__", None)
    if not isinstance(steps, optax.MultiSteps):
        return 0
    fixed, skips = opened(steps._every_k_schedule)[0], opened(steps._should_skip_update_fn)[0]
    if (fixed, skips) != ("MultiSteps", "MultiSteps") or not steps._use_grad_mean:
        raise cannot_carry(
            "this MultiSteps", "unifiedopt takes the mean of a fixed number of gradients, and skips none"
        )
    return int(steps._every_k_schedule(0))


def _replace_rate(trained: list[Trained], rate: Any) -> None:
    if any(item.options["learning_rate"] != trained[0].options["learning_rate"] for item in trained):
        raise InvalidValueError("learning_rate cannot stand for several rates; use set_group on the result")
    for item in trained:
        item.options["learning_rate"] = rate


def _check_global_norm(stages: list[Stage], trained: set[int]) -> None:
    if any(stage.name == "clip_by_global_norm" and stage.members != trained for stage in stages):
        raise cannot_carry("this clip_by_global_norm", "here the norm spans exactly the weights that are trained")


class _Recogniser:
    """Consumes one weight's stages in the order in which our step has them."""

    def __init__(self, stages: list[Stage], position: int, by_position: Callable[[Any], dict[int, Any]]) -> None:
        self._position, self._by_position = position, by_position
        self._left = deque(stage for stage in stages if position in stage.members)
        self._chain = ", ".join(stage.name for stage in self._left)
        self.frozen = self._item = Trained(None, NATIVES["optax"]["sgd"], {"weight_decay": 0.0})
        self._options = self._item.options

    def read(self, weight: Any, name: str) -> Trained:
        """The result has no `weight` if the weight is frozen."""
        if self._left and self._left[-1].name == "set_to_zero":
            return self._item
        self._item.weight, self._name = weight, name
        self._before_the_rule()
        if stage := self._take(*RULE_STAGES):
            self._rule(stage)
        if self._item.native.name == "adafactor":
            self._after_adafactor(weight.shape)
        else:
            self._after_the_rule()
        if self._left:
            raise self._unknown()
        return self._item

    def _take(self, *names: str) -> Stage | None:
        return self._left.popleft() if self._left and self._left[0].name in names else None

    def _need(self, name: str) -> Stage:
        if stage := self._take(name):
            return stage
        raise self._unknown()

    def _unknown(self) -> UnsupportedError:
        where = f"at {self._left[0].name}" if self._left else "at its end"
        return cannot_carry(f"the chain ({self._chain}) of {self._name!r}", f"it leaves every rule of ours {where}")

    def _before_the_rule(self) -> None:
        if len(self._left) > 1 and self._left[0].name == "scale" and self._left[0].arguments["step_size"] > 0:
            self._options["gradient_scale"] = float(self._need("scale").arguments["step_size"])
        if stage := self._take("clip"):
            self._options["clip_value"] = float(stage.arguments["max_delta"])
        if stage := self._take("clip_by_global_norm"):
            self._options["global_clip_norm"] = float(stage.arguments["max_norm"])
        self._decay("l2")

    def _decay(self, mode: str, sign: float = 1.0) -> bool:
        stage = self._take("add_decayed_weights")
        if stage is None:
            return False
        strength = stage.arguments["weight_decay"]
        if callable(strength) or (strength and self._options["weight_decay"]):
            raise cannot_carry("this weight decay", "unifiedopt has one decay for a weight, of a fixed strength")
        if sign * strength < 0:
            raise cannot_carry("this add_decayed_weights", "where it stands, it makes the weights grow")
        if not self._options["weight_decay"]:
            self._options |= {"weight_decay": abs(float(strength)), "weight_decay_mode": mode}
            self._item.decays = self._position not in stage.excluded
        return True

    def _rule(self, stage: Stage) -> None:
        name, values = RULE_STAGES[stage.name], dict(stage.arguments)
        if name == "adam" and values["nesterov"]:
            name = "nadam"
        elif name == "adafactor":
            values["eps"] = values.pop("epsilon")
            if opened(values["decay_rate_fn"])[0] != "_decay_rate_pow":
                raise cannot_carry("decay_rate_fn", "Adafactor's decay is a power of the step here")
        elif name == "muon":
            values |= self._need("scale_by_shape").arguments
            if self._item.weight.ndim != 2:
                raise cannot_carry(f"Muon on {self._name!r}", "unifiedopt orthogonalises only matrices")
        native = self._item.native = NATIVES["optax"][name]
        if unknown := set(values) - {*native.spelled, *native.only, *HARMLESS}:
            raise cannot_carry(f"{stage.name}({min(unknown)}=...)", "unifiedopt does not know this argument")
        self._options |= native.read(values) | ({"centered": True} if stage.name == "scale_by_stddev" else {})
        if name == "lars":
            self._options["momentum"] = 0.0
            self._item.adapts = self._position not in stage.excluded
        self._state(stage)

    def _state(self, stage: Stage) -> None:
        for theirs, ours in self._item.native.slots.items():
            if theirs in stage.state._fields:
                slot = self._item.slots[ours] = self._by_position(getattr(stage.state, theirs))[self._position]
                if theirs in ("mu", "trace") and slot.dtype.itemsize < self._item.weight.dtype.itemsize:
                    why = "unifiedopt keeps state in the weight's precision, so the run would differ"
                    raise cannot_carry(f"a mu_dtype or accumulator_dtype of {slot.dtype}", why)

    def _after_the_rule(self) -> None:
        name = self._item.native.name
        buffered = name in ("sgd", "rmsprop") and self._momentum(inside=False)
        decays = name != "lars" and self._decay("decoupled")
        if name == "adam" and (stage := self._take("scale_by_trust_ratio")):
            if stage.arguments != {"min_norm": 0, "trust_coefficient": 1, "eps": 0}:
                raise cannot_carry("this scale_by_trust_ratio", "Lamb's ratio is ‖w‖ / ‖u‖ here, with no settings")
            self._item.native, self._item.adapts = NATIVES["optax"]["lamb"], self._position not in stage.excluded
            self._options |= {"weight_decay_mode": "direction"} if decays else {}
        elif name == "adam" and decays:
            self._item.native = NATIVES["optax"]["adamw"]
        self._rate(-1.0)
        if name in ("sgd", "rmsprop", "lars") and not (buffered or decays) and self._momentum(inside=True):
            self._item.slots["b"] = -self._item.slots["b"]  # the buffer of updates, which are added
        if self._item.native.name not in ("lamb", "lars"):  # their ratios would see the weight before its decay
            self._decay("unscaled", sign=-1.0)

    def _momentum(self, inside: bool) -> bool:
        stage = self._take("trace")
        if stage is None:
            return False
        native = self._item.native
        self._options |= native.read({"momentum": stage.arguments["decay"], "nesterov": stage.arguments["nesterov"]})
        if native.name != "lars":
            self._options["rate_in_buffer"] = inside
        self._state(stage)
        return True

    def _rate(self, factor: float) -> None:
        """`factor` is the sign that the stages must give the update."""
        schedule = None
        while stage := self._take("scale", *([] if schedule else ["scale_by_schedule"])):
            schedule = stage.arguments.get("step_size_fn", schedule)
            factor *= float(stage.arguments.get("step_size", 1.0))
        rate = factor + 0.0 if schedule is None else schedule_from(schedule, factor)
        if (rate(1) if callable(rate) else rate) < 0:
            raise self._unknown() if self._left else cannot_carry(f"the chain ({self._chain})", "it ascends the loss")
        self._options["learning_rate"] = rate

    def _after_adafactor(self, shape: tuple[int, ...]) -> None:
        self._options["clip_threshold"] = float(self._need("clip_by_block_rms").arguments["threshold"])
        self._rate(1.0)
        self._options["epsilon_2"] = float(self._need("scale_by_param_block_rms").arguments["min_scale"])
        self._decay("unscaled")
        if self._need("scale").arguments["step_size"] != -1:
            raise self._unknown()
        axes, slots = np.argsort(shape), self._item.slots
        if len(shape) > 1 and axes[-1] < axes[-2]:  # optax's rows are means over the longest axis, wherever it is
            slots["row"], slots["column"] = slots["column"], slots["row"]
