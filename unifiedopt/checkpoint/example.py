"""An input and its output, saved with a run, by which a load checks that the model still computes the same."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from unifiedopt.adapters.base import Array
from unifiedopt.adapters.layout import FIRST, LAST
from unifiedopt.checkpoint import extra_state, feature_maps, matching, running, values
from unifiedopt.checkpoint.contents import Contents, Item
from unifiedopt.checkpoint.matching import Layer
from unifiedopt.checkpoint.running import Call, Run
from unifiedopt.checkpoint.sides import Assignment, Side, frameworks
from unifiedopt.checkpoint.snapshot import Snapshot
from unifiedopt.errors import InvalidTypeError, InvalidValueError

Move = Callable[[Array], Array]
MOVES: dict[str, Move] = {
    "": lambda array: array,
    LAST: lambda array: np.moveaxis(array, 1, -1) if array.ndim > 2 else array,
    FIRST: lambda array: np.moveaxis(array, -1, 1) if array.ndim > 2 else array,
    "time first": lambda array: array.swapaxes(0, 1) if array.ndim > 2 - (array.dtype.kind in "iu") else array,
}
"""The ways in which another framework may want a batch."""
ALLOWED = "it may have arrays, dense tensors"


def recorded(contents: Contents, example: Any, forward: Any) -> dict[str, Any]:
    """The example as plain data, which refers to its arrays by their index in `arrays`."""
    inputs = values.encoded(example if type(example) is tuple else (example,), "the example", ALLOWED, True)
    if forward is None and not running.is_runnable(contents):
        raise InvalidTypeError(
            "these weights are no model that can be called; pass forward=, a function of the weights and the example, "
            "such as model.apply in Linen"
        )
    try:
        first, second = running.run(contents, {}, [], _decoder(inputs, MOVES[""], contents), forward, times=2)
    except MemoryError:
        raise
    except Exception as error:
        raise InvalidValueError(f"the model cannot run the example: {type(error).__name__}: {error}") from error
    if not first.outputs:
        raise InvalidTypeError("the example's output must be a tensor, or a list, tuple or dict with tensors")
    if _error(first.outputs, second.outputs, [""]) > first.tolerance:
        raise InvalidValueError(
            "the model gives the example another output each time, even in inference mode, so no load could check it; "
            "pass forward=, a function that draws no random numbers"
        )
    return {
        "value": inputs["value"],
        "arrays": [*inputs["arrays"], *first.outputs],
        "outputs": len(first.outputs),
        "tolerance": first.tolerance,
        "calls": [list(call) for call in first.calls],
    }


class _Outcome(NamedTuple):
    error: float
    run: Run


class Check:
    """Runs the saved example on the weights of a load. They are as they were after each run."""

    def __init__(self, snapshot: Snapshot, contents: Contents, forward: Any, saved: Side, wanted: Side) -> None:
        example = snapshot.example or {}
        self._snapshot, self._contents, self._wanted = snapshot, contents, wanted
        self._forward, self._example = forward, example
        self._saved = Run(
            example["arrays"][-example["outputs"] :], [Call(*one) for one in example["calls"]], example["tolerance"]
        )
        self._passed: Run | None = None
        is_same = frameworks(saved) == frameworks(wanted)
        formats = [feature_maps.data_format(side) for side in (saved, wanted)]
        likeliest = formats[1] if formats[0] and formats[0] != formats[1] else ""
        self._moves = [""] if is_same and saved else sorted(MOVES, key=lambda name: name != likeliest)
        self._packings: list[Mapping[str, Any]] = [example] if is_same or forward else _packings(example)

    def calls(self) -> tuple[list[str], list[str]]:
        """The order in which the saved model and this one run their layers."""
        saved, own = ([call.path for call in run.calls] for run in (self._saved, next(self._runs({}, []))))
        return saved, own

    def may_be_swapped(self, *pairs: tuple[Layer, Layer]) -> bool:
        """Whether each of two layers had, in the first run that passed, the input of the other's partner."""
        assert self._passed
        inputs = []
        for layers, run in zip(zip(*pairs), (self._passed, self._saved)):
            first, second = (matching.rank(layer, [call.path for call in run.calls]) for layer in layers)
            if first == second or len(run.calls) in (first, second):  # one call runs both in order, or one is not run
                return False
            inputs.append([run.calls[first].input, run.calls[second].input])
        bound = self._bound(self._passed)
        return all(
            not (own and saved) or np.abs(np.subtract(own, saved)).max() <= bound * np.abs(saved).max()
            for own, saved in zip(inputs[0], reversed(inputs[1]))
        )

    def insist(self) -> None:
        """For weights that hold their values already."""
        if difference := self.difference({}, {})[1]:
            raise InvalidValueError(difference)

    def difference(self, arrays: Mapping[Item, Array], sources: Mapping[str, Assignment]) -> tuple[float, str]:
        """The output's error if the weights have these values, and its description, which is empty within the bound."""
        outcomes, contents = [], self._contents
        states = extra_state.for_modules(self._snapshot, contents, {n: s.saved_name for n, s in sources.items()})
        for run in self._runs(arrays, states):
            error = _error(self._saved.outputs, run.outputs, self._moves)
            if error <= self._bound(run):
                self._passed = self._passed or run
                return error, ""
            outcomes.append(_Outcome(error, run))
        error, run = max(outcomes, key=lambda outcome: len(self._matching(outcome.run)))
        if error == np.inf:
            shapes = [[array.shape for array in one.outputs] for one in (run, self._saved)]
            how = "has other values" if shapes[0] == shapes[1] else f"has the shapes {shapes[0]}, not {shapes[1]}"
        else:
            how = f"differs by {error:.2g} of its largest value"
        how += self._culprit(run)
        return error, f"the model does not give the output that was saved for the example: it {how}"

    def _bound(self, run: Run) -> float:
        return max(run.tolerance, self._saved.tolerance)

    def _runs(self, arrays: Mapping[Item, Array], states: extra_state.States) -> Iterator[Run]:
        """One for each form of the inputs that the model takes."""
        contents, errors, seen, failures = self._contents, [], list[Any](), 0
        inputs = self._example["arrays"][: -self._example["outputs"]]
        for move in map(MOVES.__getitem__, self._moves):
            if (form := [(moved.shape, moved.strides) for moved in map(move, inputs)]) in seen:
                continue
            seen.append(form)
            for example in self._packings:
                try:
                    (run,) = running.run(contents, arrays, states, _decoder(example, move, contents), self._forward)
                except MemoryError:
                    raise
                except Exception as error:
                    errors.append(error)
                else:
                    yield run
                    break
            else:
                failures += 1
        if failures == len(seen):
            raise InvalidValueError(
                f"the model cannot run the saved example, whose arrays have the shapes {[a.shape for a in inputs]}; "
                "pass forward=, a function of the weights and the example, or check_example=False. "
                f"{type(errors[0]).__name__}: {errors[0]}"
            ) from errors[0]

    def _matching(self, run: Run) -> list[list[float]]:
        """The summaries of this run that the saved one has too, at any layer."""
        saved = np.array([one for call in self._saved.calls for one in (call.input, call.output) if one])
        tolerance = self._bound(run)
        own = [one for call in run.calls for one in (call.input, call.output) if one and saved.size]
        return [one for one in own if (np.abs(saved - one).max(1) <= tolerance * np.abs(one).max()).any()]

    def _culprit(self, run: Run) -> str:
        """Frameworks draw the borders of layers differently: one may include the activation, or stack several cells.
        So a layer has passed if its output, or what comes of it, is a value that the saved model had too."""
        layouts = [one.layout for one in self._wanted.values() if one.layout and not one.layout.optional]
        holders = {layout.composite.layer if layout.composite else layout.layer: layout for layout in layouts}
        measured = {call.path for call in run.calls if call.output}
        is_cell = {}
        for path, layout in holders.items():
            while layout.composite and path not in measured and "." in path:
                path = path.rpartition(".")[0]
            is_cell[path] = bool(layout.composite and layout.composite.kind != "attention")
        calls, matching = [call for call in run.calls if call.output and call.path in is_cell], self._matching(run)
        for index, call in enumerate(calls if any(call.output for call in self._saved.calls) else ()):
            later, earlier = calls[index + 1 :], [one.input for one in calls[: index + 1]]
            results = [call.output, *(one.input for one in later[:1])]
            if is_cell[call.path]:
                results += [value for one in later for value in (one.input, one.output)]
            if not any(value in matching and value not in earlier for value in results) and call.output not in matching:
                where = "" if not call.input or call.input in matching else ", whose input differs already"
                return f". The first layer that differs is {call.path or 'the model itself'!r}{where}"
        return ". The outputs of its layers with weights agree" if calls and matching else ""


def _packings(example: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A Keras model takes several inputs as one list, and most others as several arguments."""
    match example["value"]:
        case {"tuple": [{"list": inputs} | {"tuple": inputs}]}:
            return [example, {**example, "value": {"tuple": inputs}}]
        case {"tuple": [_, _, *_] as inputs}:
            return [example, {**example, "value": {"tuple": [{"list": inputs}]}}]
    return [example]


def _decoder(inputs: Mapping[str, Any], move: Move, contents: Contents) -> Callable[[], Any]:
    """Makes the inputs as tensors beside the weights, anew for each run, since a model may write to them."""
    backend, like = contents.backend, contents.backend.read(contents.tree.leaves[0])
    dtype = backend.describe(like).dtype

    def tensor(array: Array, on_host: bool) -> Any:
        array = move(array)
        if array.dtype == np.float64 and "float" in dtype:  # NumPy's default, which few models take
            array = array.astype(dtype if dtype in ("float64", "float16") else "float32")
        return backend.tensor(array.copy(), like)

    return lambda: values.decoded(inputs, "the example", tensor)


def _error(saved: list[Array], outputs: list[Array], moves: list[str]) -> float:
    """The largest difference, as a share of each output's largest value. A framework may give more outputs than
    another, such as a recurrent layer's last state, so only as many are compared as both have."""

    def between(wanted: Array, got: Array) -> float:
        if wanted.shape != got.shape:
            return np.inf
        if wanted.dtype.kind in "biu":
            return 0.0 if np.array_equal(wanted, got) else np.inf
        wanted, got = (array.astype(complex if array.dtype.kind == "c" else float) for array in (wanted, got))
        finite = np.isfinite(wanted)
        if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
            return np.inf
        gap = np.abs(wanted[finite] - got[finite]).max(initial=0)
        return float(gap and gap / max(np.abs(wanted[finite]).max(), 1e-30))

    errors = (min(between(MOVES[move](wanted), got) for move in moves) for wanted, got in zip(saved, outputs))
    return max(errors, default=np.inf)
