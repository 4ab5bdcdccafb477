"""Wraps functions of torch for a while, in a way that others who wrap them can live with."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Patch(NamedTuple):
    owner: Any  # a class or a module
    name: str
    # A wrapper may outlive its use, or be there twice. It must then do no harm.
    wrap: Callable[[Function], Function]


class Patches:
    def __init__(self, wanted: Callable[[], Iterable[Patch]]) -> None:
        self._wanted = wanted
        self._made: dict[Patch, tuple[Function, Function]] = {}  # the original, and ours around it
        self.is_on = False

    def set(self, is_on: bool) -> None:
        if is_on and not self.is_on:
            self.apply()
        elif self.is_on and not is_on:
            for (owner, name, _), (original, wrapper) in self._made.items():
                if vars(owner).get(name) is wrapper:  # else someone has wrapped ours since
                    setattr(owner, name, original)
            self._made.clear()
        self.is_on = is_on

    def apply(self) -> None:
        """Makes those of the wanted patches that are not made yet."""
        for patch in self._wanted():
            if patch not in self._made:
                original = vars(patch.owner)[patch.name]
                wrapper = functools.wraps(original)(patch.wrap(original))
                self._made[patch] = original, wrapper
                setattr(patch.owner, patch.name, wrapper)
