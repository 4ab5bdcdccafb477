"""Every build of the extension has what `_native.pyi` declares, with or without CUDA."""

import ast
import re
from pathlib import Path

import pytest

import pyguard_kernels as pg
from pyguard_kernels.runtime import backend

STUB = ast.parse(Path(pg.__file__).with_name("_native.pyi").read_text()).body
FUNCTIONS = {node.name: node.args for node in STUB if isinstance(node, ast.FunctionDef)}
CLASSES = {node.name: node.bases for node in STUB if isinstance(node, ast.ClassDef)}
VALUES = {node.target.id for node in STUB if isinstance(node, ast.AnnAssign)}


def public(names):
    return {name for name in names if not name.startswith("_")}


@pytest.fixture(params=["installed", "emulated"])
def native(request):
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    return backend.native


def test_the_names_are_the_stubs(native):
    assert public(vars(native)) == public({*FUNCTIONS, *CLASSES, *VALUES})


def test_each_class_has_its_bases(native):
    for name in public(CLASSES):
        bases = {base.__name__ for base in getattr(native, name).__mro__}
        assert {ast.unparse(base) for base in CLASSES[name]} <= bases, name


def test_each_function_takes_its_arguments(native):
    """pybind11 writes a signature into the docstring. The few raw functions have none."""
    docs = {name: getattr(native, name).__doc__ or "" for name in public(FUNCTIONS)}
    signatures = {
        name: doc.split("\n")[0] for name, doc in docs.items() if doc.startswith(name + "(")
    }
    assert len(signatures) > len(docs) / 2
    for name, signature in signatures.items():
        declared = [*FUNCTIONS[name].posonlyargs, *FUNCTIONS[name].args]
        assert len(re.findall(r"\w+: ", signature)) == len(declared), signature


def test_the_questions_about_launches_have_answers_before_any_launch(native):
    assert native.is_capturing() is False
    assert native.wait_for_replays() is None
    assert list(native.take_replayed()) == []
