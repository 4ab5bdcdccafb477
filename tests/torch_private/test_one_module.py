"""Every private name of torch is spelled in one module, and has a test in this folder."""

import ast
import re
from pathlib import Path

import pytest
import torch

from pyguard_kernels.runtime import torch_private as private
from tests.helpers import ROOT

MODULE = Path(private.__file__)
SOURCES = sorted(MODULE.parent.parent.rglob("*.py"))
PYTHONS_OWN = {"_getframe", "_exit", "_replace", "_asdict", "_fields", "_make", "_native"}
# These take an attribute's name as a string.
BY_NAME = {"getattr", "setattr", "hasattr", "delattr", "replaced", "attrgetter", "methodcaller"}


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value) == "self":
                yield node.attr
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def names_used(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if not ast.unparse(node.value).endswith("aten"):  # an op is public by its schema
                yield node.attr
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                yield from f"{getattr(node, 'module', '')}.{alias.name}".split(".")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in BY_NAME:
            yield from (arg.value for arg in node.args if isinstance(arg, ast.Constant))
        elif isinstance(node, ast.Compare) and isinstance(node.left, ast.Constant):
            yield node.left.value  # "name" in vars(x)


def foreign_names(source):
    """The private names that a module uses and does not define."""
    tree = ast.parse(source)
    return {*filter(is_private, names_used(tree))} - {*names_defined(tree)} - PYTHONS_OWN


def test_no_other_module_spells_a_private_name():
    others = [path for path in SOURCES if path != MODULE]
    found = {str(path): names for path in others if (names := foreign_names(path.read_text()))}
    assert not found, f"move these to {MODULE.name}"


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.DisableTorchFunction",
        "from torch._dynamo import config",
        "from torch.autograd.graph import _engine_run_backward",
        "import torch._inductor.config",
        "t._version",
        "module._call_impl = other",
        "getattr(model, '_orig_mod', model)",
        "'_is_replica' in vars(module)",
    ],
)
def test_the_search_finds_each_spelling(source):
    assert foreign_names(source)


def test_what_the_extension_looks_up_is_here_too():
    binding = "".join(path.read_text() for path in (ROOT / "csrc" / "python").glob("*.cpp"))
    looked_up = {name for name in re.findall(r'"(_[a-z]\w+)"', binding) if name in vars(torch._C)}
    assert looked_up <= {getattr(value, "__name__", "") for value in vars(private).values()}


def test_every_name_has_a_test():
    body = ast.parse(MODULE.read_text()).body
    names = [node.name for node in body if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    names += [node.target.id for node in body if isinstance(node, ast.AnnAssign)]
    names += [node.targets[0].id for node in body if isinstance(node, ast.Assign)]
    files = Path(__file__).parent.glob("test_*.py")
    tests = {name for path in files for name in names_defined(ast.parse(path.read_text()))}
    assert [n for n in names if not is_private(n) and f"test_{n.lower()}" not in tests] == []
