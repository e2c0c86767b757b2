"""What a backend may offer besides arrays. Each class as it stands here is that of a framework that offers nothing."""

import contextlib
import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from unifiedopt.adapters.layers import Watcher
from unifiedopt.adapters.layout import Part
from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.errors import InvalidTypeError, UnsupportedError

Lend: TypeAlias = Callable[
    [Sequence[Tensor], Sequence[Tensor]], contextlib.AbstractContextManager[tuple[Any, Callable[[], list[Tensor]]]]
]


@dataclass(eq=False)
class Members:
    """The weights inside a framework's own container, such as a model."""

    weights: list[Tensor]
    names: Callable[[], list[str]]
    rebuild: Callable[..., Any]
    """Gives the container with these weights and, if a second list follows, these buffers. One that changes in place
    gets the values, and is returned."""

    # The rest is for a backend that returns new arrays.

    layout: Any = None
    """Equal for two containers if the names are, and a forward pass computes the same function of their arrays."""
    buffers: Sequence[Tensor] = ()
    """The arrays that are not trained: statistics, random keys, frozen weights."""
    lend: Lend | None = None
    """Set if the container changes in place although arrays do not. Takes weights and buffers, which may be traced,
    for a block. Yields a model that holds them, and a function that gives its buffers after the forward pass."""
    model: Any = None
    """The container. `weights.tree.flatten` fills this in."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Members) and self.layout == other.layout

    def __hash__(self) -> int:
        return len(self.weights)  # a layout may hold objects that cannot be hashed


class Models:
    """The framework's models as weights."""

    has_layers = False
    """True: its layers lay weights out in their own way, which `parts` describes."""

    def members(self, container: Any) -> Members | None:
        """None unless `container` is one of this framework's models."""
        return None

    def mode(self, value: Any) -> Any:
        """Where weights change in place, the settings of a model for which a compiled step is traced anew."""
        return None

    def gradients_by_name(self, gradients: Any) -> dict[str, Any] | None:
        """A model's gradients, if they are in the plain containers in which this framework nests them."""
        return None

    def parts(self, model: Any) -> list[Part] | None:
        """All that a checkpoint holds of a model: its members, and its untrained state. None: just the members.

        Where arrays are immutable, the trained parts are its `Members.weights` and the others its buffers, in order.
        """
        return None

    def statistics(self, model: Any) -> list[Tensor]:
        """Those of its `parts` that hold floats and are not trained. A moving average asks in every step."""
        return []

    def evaluating(self, model: Any, watcher: Watcher) -> contextlib.AbstractContextManager[tuple[Any, Any]]:
        """A block for a checkpoint's example, in which the calls of layers go through `watcher` and no generator moves
        on. Yields the model in inference mode and, unless that is simply called, a function of its inputs."""
        return contextlib.nullcontext((model, None))

    def laid_out_by(self, tensor: Tensor) -> str | None:
        """The `Layout.framework` of a layer's weight, if that is not the backend's name."""
        return None

    def is_layer_weight(self, tensor: Tensor) -> bool:
        """Whether `tensor`, seen apart from any model, is certainly laid out for one of the framework's layers."""
        return False

    def label(self, weights: Sequence[Tensor]) -> list[str] | None:
        """Names for a plain list of weights that carry their own."""
        return None

    def resolve(self, weights: list[Tensor]) -> None:
        """Replace, in the list, a distributed model's temporary tensors by the weights that they stand for."""

    def constrain(self, weights: list[Tensor], trained: Callable[[], list[Tensor]]) -> None:
        """After a direct call: apply the constraints that the trained weights carry, as the framework does."""


class GradientHooks(ABC):
    """A backward pass that reports each gradient as it is completed, so that it can be applied and freed."""

    @abstractmethod
    def check(self) -> None:
        """Refuse, if something that is switched on needs the gradients to stay."""

    @abstractmethod
    def gradient_sizes(self, weights: Sequence[Tensor], names: Sequence[str]) -> list[int]:
        """In bytes, and 0 for a frozen weight. Refuses weights that cannot be updated one after the other."""

    @abstractmethod
    def installed(
        self, weights: list[Tensor], take: Callable[[Tensor, Any], None]
    ) -> contextlib.AbstractContextManager[None]:
        """A block in which `take` gets each weight, and its device's queue."""


class Autodiff:
    """Differentiation beyond a plain function of the weights."""

    hooks: Any = None
    """Its `GradientHooks`, if it has any."""

    frees_graph = False
    """True: a backward pass does, unless `of_value` or `Backend.differentiate` gets `retain_graph=True`."""

    def of_value(self, loss: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
        """The gradients of a loss that is already computed."""
        raise InvalidTypeError(
            "this backend cannot differentiate a loss that is already computed; pass a function "
            "of the weights: opt.gradient(lambda weights: ..., weights)"
        )

    def clear(self, weights: list[Tensor]) -> None:
        """Before a backward pass: forget the gradients that the framework keeps on these weights, and would add to."""

    def kept(self, weights: list[Tensor]) -> list[Tensor | None]:
        """After a backward pass: the gradients that the framework keeps on these weights."""
        raise UnsupportedError(
            "this backend has no loss.backward() to update during; use opt.compile(loss, in_backward=True)"
        )

    def staged(self, loss: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any] | None:
        """If the user compiled `loss`: a function of (derivative, cache key) that compiles the derivative too."""
        return None

    def uncompiled(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        """`loss` without a compiler of the user's that would hide its changes to a model's buffers."""
        return loss

    def traceable(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        """`loss`, as the framework would call it if the user's own code did."""
        return loss

    def record(self, owner: object) -> contextlib.AbstractContextManager[Any]:
        """Make the losses that are computed in this block differentiable, until `owner` records again."""
        return contextlib.nullcontext()


@dataclass(frozen=True)
class Packing:
    """The form in which a compiled step is passed the optimizer's cells. Equal ones can share a program."""

    def pack(self, cells: list[Tensor]) -> list[Tensor]:
        return cells

    def unpack(self, bundle: list[Tensor]) -> list[Tensor]:
        return bundle


class Compiler(ABC):
    """What `opt.compile` needs to make one program of a training step. `Execution` must have its hooks for a trace."""

    @abstractmethod
    def compile(self, function: Callable[..., Any], given: Sequence[Any]) -> Callable[..., Any]:
        """`function`, compiled, and traced now for the arguments `given`: nested lists of arrays and None.

        The first argument and result are the weights, and the second the state, whose memory may be reused.
        Where weights change in place, both are empty.
        """

    @abstractmethod
    def can_start(self) -> bool:
        """False inside a trace of the user's own, where a step is the two calls."""

    @abstractmethod
    def is_array(self, value: Any) -> bool:
        """Whether arguments of this type are passed to a program, and not built into it."""

    @abstractmethod
    def number(self, value: float, like: Tensor) -> Tensor:
        """A Python argument, as an array that can meet the weight `like`."""

    @abstractmethod
    def numbers(self, values: list[float]) -> Tensor:
        """Rates and options, as one vector of the widest float that `Execution.xp` computes in."""

    def form(self, array: Tensor) -> Any:
        """Equal for two weights that one program can take."""
        return array.shape, array.dtype

    def own(self, cell: Tensor) -> Tensor:
        """A slot, which may be a NumPy array of the Numba kernels, as a cell that programs may take over."""
        return cell

    def packing(self, cells: list[Tensor]) -> Packing:
        return Packing()


class PlanNumbers(Protocol):
    """Makes a plan's numbers, its decision and its next counts on the device. Making one may refuse the plan."""

    def commit(self, state: Any) -> None:
        """Once the plan has its state: set each batch's `scalars`."""

    def follow(self) -> bool:
        """Send the rates and options that have changed. False if a change needs a new plan."""

    def before_measuring(self) -> None:
        """Fill the scalars that the global norm depends on."""

    def prepare(self, norm: Tensor) -> Callable[[], None]:
        """The function that fills the other scalars, and advances the counts."""


class Execution:
    """Where a step runs: under the framework's traces, or on several workers."""

    xp: Namespace
    """The namespace of the step's numbers under a trace."""
    largest_count: float = math.inf
    """Under a trace, counts stop here and do not wrap."""
    keeps_steady = False
    """Whether a trace keeps a rule's running numbers. It must, if options can change between traced steps."""
    compiler: Compiler | None = None
    numbers: Callable[[Any, Any], "PlanNumbers"] | None = None
    """From a traced plan and its stepper. With these, such plans are kept, and `xp` computes nothing."""

    def run(self, stepper: Any, tree: Any, gradients: list[Any]) -> Any:
        """Call `stepper.step`, with whatever a trace or the other workers need around it."""
        return stepper.step(tree, gradients)

    def enrol(self, optimizer: Any) -> None:
        """Make a new optimizer known to the framework."""

    def settle(self, stepper: Any) -> None:
        """Before state is changed outside a step: bring it into the form that it has between eager steps."""

    def is_tracing(self) -> bool:
        return False

    def outside_trace(self, tree: Any) -> contextlib.AbstractContextManager[Any]:
        """A block that makes what all later steps of these weights use, and that a trace must not repeat."""
        return contextlib.nullcontext()

    def planned(self, tree: Any) -> None:
        """The step of these weights has switched to another plan, whose runners may now be wrapped or replaced."""

    def counts_on_device(self, tree: Any) -> bool:
        """Whether `numbers` can spare the eager steps of these weights a wait."""
        return False

    def can_capture(self, tree: Any) -> bool:
        return False

    def captured(self, stepper: Any, step: Callable[..., Any]) -> Callable[..., Any]:
        """`step`, a function of a tree and the loss's arguments, replayed from graphs on the device."""
        raise NotImplementedError

    def counter(self, value: Any) -> Tensor:
        """A cell that a traced step can count in, from a number or a list of them."""
        raise NotImplementedError

    def distinct_rows(self, indices: Tensor, height: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Under a trace: the distinct indices, each index's place among them, their count, and "all in range"."""
        raise UnsupportedError("this backend takes no sparse gradients under a trace")


@dataclass(frozen=True)
class Interop:
    """The framework's own optimizer interface, in two modules of `package` that are imported on first use."""

    package: str

    @property
    def bridge(self) -> Any:
        """Has `bridge(optimizer, argument)`, which makes ours into one of the framework's optimizers."""
        return importlib.import_module(f"{self.package}.bridge")

    @property
    def takeover(self) -> Any:
        """Has `snapshot(handover)`, which reads one of the framework's optimizers, and gives None for all else."""
        return importlib.import_module(f"{self.package}.takeover")
