"""Every name that a user meets has a docstring with an example, and the example is true."""

import doctest
import inspect
from functools import cached_property

import pytest
import torch

import pyguard_kernels as pg
from pyguard_kernels.diagnosis.report import Sample
from pyguard_kernels.scanning import ScanResult
from pyguard_kernels.scanning.findings.finding import Finding
from pyguard_kernels.scanning.sources import Unreadable
from pyguard_kernels.scanning.summary import BadSample
from pyguard_kernels.skipping import Skipped

RESULT_TYPES = [Sample, Skipped, ScanResult, BadSample, Finding, Unreadable]


def members_of(kind):
    """Its methods and properties. A module's `forward` and the like are torch's to document."""
    for base in kind.__mro__:
        if base.__module__.startswith(pg.__name__):
            for name, member in vars(base).items():
                is_code = inspect.isfunction(member) or isinstance(
                    member, (property, cached_property)
                )
                if is_code and not name.startswith("_") and not hasattr(torch.nn.Module, name):
                    yield f"{kind.__name__}.{name}", member


def public_names():
    names = {"pg": pg} | {name: getattr(pg, name) for name in pg.__all__}
    names |= {f"nn.{name}": getattr(pg.nn, name) for name in pg.nn.__all__}
    names |= {kind.__name__: kind for kind in RESULT_TYPES}
    for kind in [*filter(inspect.isclass, names.values())]:
        names |= members_of(kind)
    return names


PUBLIC = public_names()


def complaints_about(name, docstring):
    names = {"torch": torch, "pg": pg}
    test = doctest.DocTestParser().get_doctest(docstring or "", names, name, None, 0)
    if not any(example.want for example in test.examples):
        return "it has no example with an expected output"
    if docstring.lstrip().startswith(">>>"):
        return "it has no text before its example"
    output = []
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=output.append)
    return "".join(output)


@pytest.mark.parametrize("name", PUBLIC)
def test_its_example_runs_and_gives_what_it_shows(name):
    complaints = complaints_about(name, PUBLIC[name].__doc__)
    assert not complaints, complaints


@pytest.mark.parametrize(
    "docstring",
    [None, "Adds.", "Adds.\n\n>>> two = 1 + 1", ">>> 1 + 1\n2", "Adds.\n\n>>> 1 + 1\n3"],
)
def test_a_missing_or_untrue_docstring_is_noticed(docstring):
    assert complaints_about("add", docstring)


def test_methods_and_properties_are_among_the_names():
    assert {"ScanResult.to_dict", "ScanResult.ok", "BadSample.report"} <= PUBLIC.keys()
