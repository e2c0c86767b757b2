"""The adapter: five methods and a namespace make a backend. `native` is optional."""

from typing import Any

import numpy as np
from autograd.tracer import getval

import unifiedopt as uo
from unifiedopt.adapters.base import Array, Backend, Derivative, Objective, Spec
from unifiedopt.adapters.math import Math
from unifiedopt.engines.native import NativeKernel
from unifiedopt.step.update import Hyper

from . import framework
from .framework import Box


class BoxedBackend(Backend):
    name = "boxed"
    version = "1.0"
    math = Math(framework)
    tensor_types = (Box,)

    def tensor(self, array: Array, like: Box | None = None) -> Box:
        return Box(np.array(array))

    def to_numpy(self, tensor: Box) -> Array:
        return np.array(getval(tensor.value))

    def describe(self, tensor: Box) -> Spec:
        return Spec(tensor.shape, tensor.value.dtype.name, "cpu")

    def write(self, cell: Box, value: Box) -> Box:
        cell.value = np.array(value.value)
        return cell

    def differentiate(self, objective: Objective, weights: list[Box]) -> Derivative:
        results: list[Any] = []

        def loss_alone(traced: list[Box]) -> Any:
            results.extend(objective(traced))
            return results[0]

        gradients = framework.gradients(loss_alone, weights)
        return Box(getval(results[0].value)), results[1], gradients

    def native(self, h: Hyper, weights: list[Box]) -> NativeKernel | None:
        return Descent() if h.rule.update is uo.SGD.update and not h.momentum else None


class Descent(NativeKernel):
    name = "framework.descend"
    decays = False  # unifiedopt does that before it calls `step`

    def step(self, weights: list[Box], gradients: list[Box], slots: list[dict[str, Box]], h: Hyper) -> list[Box]:
        for weight, gradient in zip(weights, gradients):
            framework.descend(weight, gradient, h.lr)
        return weights
