"""TensorFlow's operations under NumPy's names."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from unifiedopt.adapters.math import EXPONENT_BITS, Lengths, Math, Tensor, Widths


def _binary(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return staticmethod(lambda a, b: op(x=a, y=b))


class TensorFlowMath(Math):
    # Run eagerly, the operators spend twice as long on dispatch as the operation takes.
    add, subtract, multiply, divide = map(
        _binary, (tf.raw_ops.AddV2, tf.raw_ops.Sub, tf.raw_ops.Mul, tf.raw_ops.RealDiv)
    )
    sum = staticmethod(tf.reduce_sum)
    mean = staticmethod(tf.reduce_mean)
    max = staticmethod(tf.reduce_max)
    min = staticmethod(tf.reduce_min)
    any = staticmethod(tf.reduce_any)
    cast = staticmethod(tf.cast)
    take = staticmethod(tf.gather)
    power = staticmethod(tf.pow)
    concatenate = staticmethod(tf.concat)
    relu = staticmethod(tf.nn.relu)
    log_softmax = staticmethod(tf.nn.log_softmax)
    branch = staticmethod(tf.cond)
    stop_gradient = staticmethod(tf.stop_gradient)
    log, log1p, expm1 = map(staticmethod, (tf.math.log, tf.math.log1p, tf.math.expm1))
    real, imag = map(staticmethod, (tf.math.real, tf.math.imag))
    ceil, isfinite = map(staticmethod, (tf.math.ceil, tf.math.is_finite))

    def constant(self, value: float, like: Tensor) -> Tensor:
        return tf.constant(value, like.dtype)

    def identical(self, a: Tensor, b: Tensor) -> Tensor:
        return tf.equal(tf.bitcast(a, tf.int16), tf.bitcast(b, tf.int16))

    def without_fraction(self, x: Tensor) -> Tensor:
        return tf.cast(tf.bitcast(tf.bitcast(tf.cast(x, tf.float32), tf.int32) & EXPONENT_BITS, tf.float32), x.dtype)

    def widest(self, like: Tensor) -> str:
        return "float64"

    def norm(self, x: Tensor) -> Tensor:
        return tf.cast(tf.sqrt(tf.reduce_sum(tf.square(tf.cast(x, tf.float64)))), x.dtype)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if len(b.shape) == 1:
            return tf.tensordot(a, b, 1)
        return tf.linalg.matvec(b, a, transpose_a=True) if len(a.shape) == 1 else tf.matmul(a, b)

    integer_matmul = matmul

    def on_accelerator(self, like: Tensor) -> bool:
        """A tensor of a graph has no device yet, and will get an accelerator if there is one."""
        device = tf.DeviceSpec.from_string(getattr(like, "device", "")).device_type
        return device != "CPU" if device else any(one.device_type != "CPU" for one in tf.config.list_logical_devices())

    def rounds_products(self, like: Tensor) -> bool:
        return bool(tf.config.experimental.tensor_float_32_execution_enabled()) and self.on_accelerator(like)

    def takes_half(self, name: str, x: Tensor) -> bool:
        return name in ("matmul", "conv")

    def positions(self, x: Tensor, axis: int) -> Tensor:
        return tf.range(tf.shape(x)[axis])

    def pad(self, x: Tensor, widths: Widths, value: float) -> Tensor:
        return tf.pad(x, widths, constant_values=self.constant(value, x))

    def softmax(self, x: Tensor, axis: int) -> Tensor:
        return tf.nn.softmax(x, axis) if len(x.shape) <= 5 else super().softmax(x, axis)  # oneDNN's limit

    def conv(self, x: Tensor, kernel: Tensor, stride: Lengths, padding: Widths) -> Tensor:
        if x.shape[0] == 0:  # the kernel would give the shape of `x`
            return super().conv(x, kernel, stride, padding)
        return _channels_last("conv", self.pad_space(x, padding, 0.0), kernel, [1, *stride, 1])

    def max_pool(self, x: Tensor, size: Lengths, stride: Lengths) -> Tensor:
        if len(size) == 3:  # this kernel gives the whole gradient to every value near the largest
            return super().max_pool(x, size, stride)
        return self.with_extremes(lambda x: _channels_last("max_pool", x, list(size), list(stride)), x)

    def avg_pool(self, x: Tensor, size: Lengths, stride: Lengths) -> Tensor:
        if len(size) == 3 and x.dtype == tf.float64:  # there is no such kernel
            return super().avg_pool(x, size, stride)
        return _channels_last("avg_pool", x, list(size), list(stride))


def _channels_last(name: str, x: Tensor, *args: Any) -> Tensor:
    return getattr(tf.nn, f"{name}{len(x.shape) - 2}d")(x, *args, "VALID")


MATH = TensorFlowMath(tf)
