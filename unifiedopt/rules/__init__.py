"""The update rules, simplest first. Each class is the only place where its formula is written."""

from unifiedopt.errors import InvalidValueError, unknown
from unifiedopt.optimizer import RULES, Optimizer

# isort: off
from unifiedopt.rules.sgd import ASGD, SGD, Momentum
from unifiedopt.rules.rprop import Rprop
from unifiedopt.rules.adaptive import Adadelta, Adagrad, RMSprop
from unifiedopt.rules.adam import Adam, Adamax, AdamW, Nadam, RAdam
from unifiedopt.rules.ftrl import Ftrl
from unifiedopt.rules.layerwise import LARS, Lamb
from unifiedopt.rules.lion import Lion
from unifiedopt.rules.adafactor import Adafactor
from unifiedopt.rules.muon import Muon
from unifiedopt.rules.soap import SOAP
from unifiedopt.rules.ademamix import AdEMAMix
from unifiedopt.rules.schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from unifiedopt.rules.prodigy import Prodigy

__all__ = [
    "ASGD", "LARS", "RULES", "SGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lamb",
    "Lion", "Momentum", "Muon", "Nadam", "RAdam", "RMSprop", "Rprop", "SOAP", "AdEMAMix", "Prodigy",
    "ScheduleFreeAdamW", "ScheduleFreeSGD", "find",
]  # fmt: skip


def find(name: str) -> type[Optimizer]:
    """The optimizer class of that name, in any letter case."""
    key = str(name).lower()
    if key not in RULES:
        raise InvalidValueError(unknown("optimizer", name, RULES))
    return RULES[key]
