"""Model Garden's optimizer configs as typed, frozen dataclasses, which `from_config` accepts."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

from unifiedopt.config.schema import OPTIONAL_NUMBER, OPTIONAL_PATTERNS, Field, schema
from unifiedopt.config.section import ReadingRecord, Section
from unifiedopt.config.syntax.document import from_data
from unifiedopt.schedules import Schedule


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The fields that every optimizer has. `learning_rate` also takes a schedule."""

    clipnorm: float | None = None
    clipvalue: float | None = None
    global_clipnorm: float | None = None

    type: ClassVar[str]

    @classmethod
    def fields(cls) -> dict[str, Field]:
        """The schema of this optimizer's section in a file."""

        def spec(field: "dataclasses.Field[Any]") -> Any:
            if field.default is not None:
                return field.default
            return OPTIONAL_PATTERNS if field.type == Sequence[str] | None else OPTIONAL_NUMBER

        return schema(**{field.name: spec(field) for field in dataclasses.fields(cls)})

    def __post_init__(self) -> None:
        fields = self.fields()
        given = {name: getattr(self, name) for name in fields}
        if isinstance(given.get("learning_rate"), Schedule):
            del given["learning_rate"]
        for name, value in given.items():
            if fields[name].repeated and isinstance(value, str):
                given[name] = [value]
        section = Section(from_data(given, type(self).__name__), fields, "", ReadingRecord())
        for name in given:
            value = section[name]
            object.__setattr__(self, name, tuple(value) if isinstance(value, list) else value)


@dataclasses.dataclass(frozen=True)
class SGDConfig(OptimizerConfig):
    """SGD with Keras's momentum. The rate is divided by 1 + `decay` · step."""

    name: str = "SGD"
    learning_rate: float | Schedule = 0.01
    decay: float = 0.0
    nesterov: bool = False
    momentum: float = 0.0

    type = "sgd"


@dataclasses.dataclass(frozen=True)
class RMSPropConfig(OptimizerConfig):
    """RMSprop as legacy Keras computes it."""

    name: str = "RMSprop"
    learning_rate: float | Schedule = 0.001
    rho: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-7
    centered: bool = False

    type = "rmsprop"


@dataclasses.dataclass(frozen=True)
class _TwoMomentsConfig(OptimizerConfig):
    name: str
    learning_rate: float | Schedule = 0.001
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7


@dataclasses.dataclass(frozen=True)
class AdamConfig(_TwoMomentsConfig):
    """Adam with ε before the bias correction."""

    name: str = "Adam"
    amsgrad: bool = False

    type = "adam"


@dataclasses.dataclass(frozen=True)
class AdamWeightDecayConfig(_TwoMomentsConfig):
    """BERT's AdamW. It clips by global norm unless `gradient_clip_norm` is 0."""

    name: str = "AdamWeightDecay"
    amsgrad: bool = False
    weight_decay_rate: float = 0.0
    include_in_weight_decay: Sequence[str] | None = None
    exclude_from_weight_decay: Sequence[str] | None = None
    gradient_clip_norm: float = 1.0

    type = "adamw"


@dataclasses.dataclass(frozen=True)
class LAMBConfig(_TwoMomentsConfig):
    """LAMB. Left empty, `exclude_from_layer_adaptation` is `exclude_from_weight_decay`."""

    name: str = "LAMB"
    epsilon: float = 1e-6
    weight_decay_rate: float = 0.0
    exclude_from_weight_decay: Sequence[str] | None = None
    exclude_from_layer_adaptation: Sequence[str] | None = None

    type = "lamb"


TYPED = (SGDConfig, RMSPropConfig, AdamConfig, AdamWeightDecayConfig, LAMBConfig)
