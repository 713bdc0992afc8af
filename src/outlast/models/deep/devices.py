"""The device that JAX computes on, and compilation that gives the same results on every device."""

from collections.abc import Callable
from functools import wraps

import jax
import numpy as np


def has_accelerator() -> bool:
    return _get_default_device().platform != "cpu"


def get_free_bytes() -> int:
    """Return the device memory that JAX can still allocate, or zero if the device reports none, as a CPU does."""
    statistics = _get_default_device().memory_stats() or {}
    return statistics.get("bytes_limit", 0) - statistics.get("bytes_in_use", 0)


def jit_in_float32[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """`jax.jit` for predictions. By default a GPU rounds the operands of a matrix product to TF32's 10 bits."""

    @wraps(function)
    def trace_in_float32(*arguments: object, **keywords: object) -> Result:
        with jax.default_matmul_precision("float32"):
            return function(*arguments, **keywords)

    return jax.jit(trace_in_float32)


def _get_default_device() -> jax.Device:
    """Unlike `jax.devices()[0]`, this follows `jax.default_device`."""
    return jax.device_put(np.float32(0)).device
