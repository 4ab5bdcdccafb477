"""Validates the scalar arguments of public functions."""

import numbers
import operator
from typing import Any

import torch


def integer(value: Any, op: str, name: str) -> Any:
    if isinstance(value, torch.SymInt) or type(value) is int:
        return value
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{op}: {name} must be an integer, not {type(value).__name__}")


def count(value: Any, op: str, name: str) -> Any:
    value = integer(value, op, name)
    if value < 0:
        raise ValueError(f"{op}: {name} must not be negative, and is {value}")
    return value


def real(value: Any, op: str, name: str) -> Any:
    if isinstance(value, (torch.SymInt, torch.SymFloat)) or type(value) is int:
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name} must be a number, not {type(value).__name__}")
    if value != value:
        raise ValueError(f"{op}: {name} must not be NaN")
    return float(value)
