"""Checks a list, dict or iterator of tensors for NaN and Inf, in few launches."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.compiler import is_dynamo_compiling

from pyguard_kernels.diagnosis.evidence import FINITE, Rule
from pyguard_kernels.runtime import kinds
from pyguard_kernels.runtime.dispatch import enforce
from pyguard_kernels.runtime.pending import settle_all
from pyguard_kernels.runtime.reading import scan_list


class _NamedRules:
    """Builds the rule of an entry only when it is needed. It holds no tensor."""

    def __init__(self, name: str, keys: list[Any] | None = None) -> None:
        self.name, self.keys = name, keys

    def __getitem__(self, index: int) -> Rule:
        key = index if self.keys is None else self.keys[index]
        name = key if isinstance(key, str) else f"{self.name}[{key!r}]"
        return Rule(FINITE, 0, 0, None, "check_finite", name)


def _is_pair(entry: object) -> bool:
    return isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[0], str)


def _checked_natively(tensors: tuple[Any, ...], rules: _NamedRules) -> bool:
    if is_dynamo_compiling():
        return False
    results: list[Any] = []
    try:
        return scan_list(tensors, results)
    finally:
        if results:
            settle_all(results, rules)


def enforce_finite_in(collection: Any, name: str) -> Any:
    if isinstance(collection, Mapping):
        keys, tensors = list(collection), tuple(collection.values())
    elif isinstance(collection, Iterable) and not isinstance(collection, (str, bytes)):
        entries = tuple(collection)
        if _checked_natively(entries, _NamedRules(name)):
            return collection
        keys = [entry[0] if _is_pair(entry) else index for index, entry in enumerate(entries)]
        tensors = tuple(entry[1] if _is_pair(entry) else entry for entry in entries)
    else:
        raise TypeError(
            f"check_finite: {name} must be a tensor, or a list, dict or iterator of tensors, "
            f"not {type(collection).__name__}"
        )
    rules = _NamedRules(name, keys)
    if _checked_natively(tensors, rules):
        return collection
    checked = [t if t is None else enforce(t, rules[index]) for index, t in enumerate(tensors)]
    if not kinds.is_tracing():
        return collection
    # Traced code must go on with the checked copies.
    if type(collection) is dict:
        return dict(zip(keys, checked, strict=True))
    if type(collection) in (list, tuple):
        pairs = zip(keys, checked, strict=True)
        return type(collection)([(key, t) if isinstance(key, str) else t for key, t in pairs])
    return collection
