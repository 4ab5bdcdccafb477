"""Where labels came from, and what can go wrong there besides a bad label."""

from typing import Any, NamedTuple, TypeAlias

# A path, a sample's index, or the indices of a batch that cannot be taken apart.
Source: TypeAlias = str | int | tuple[int, ...]


class Unreadable(NamedTuple):
    """A file or a sample that could not be read, as listed in `ScanResult.unreadable`.

    `source` is its path or its index, and `cause` is the error as text.

    >>> samples = [{"labels": [0, 1]}, {"label_map": [1, 0]}]
    >>> pg.scan(samples, 2, target=lambda sample: sample["labels"]).unreadable
    [Unreadable(source=1, cause="KeyError: 'labels'")]
    """

    source: Source
    cause: str

    @classmethod
    def because_of(cls, source: Source, error: BaseException) -> "Unreadable":
        return cls(source, f"{type(error).__name__}: {error}")


class Flaw(NamedTuple):
    """Something that is wrong with a pair or a sample. Flaws of one cause make one finding."""

    source: Source
    cause: str
    detail: str = ""


def source_order(source: Source) -> tuple[Any, ...]:
    parts = source if isinstance(source, tuple) else (source,)
    return tuple((0, part) if isinstance(part, int) else (1, str(part)) for part in parts)


def printable(text: str) -> str:
    """Control codes and undecodable bytes as escapes, so that a name cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def name_of(source: Source, part: str = "") -> str:
    if isinstance(source, str):
        return printable(f"{source} ({part})" if part else source)
    return (
        f"the batch of samples {list(source)}" if isinstance(source, tuple) else f"sample {source}"
    )
