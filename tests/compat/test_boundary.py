"""Outside `compat`, nothing names a private part of torch or transformers, patches them, or tests their version."""

import ast
from pathlib import Path

import pytest

import ceiling_scout

SOURCE = Path(ceiling_scout.__file__).parent
LIBRARIES = ("torch", "transformers", "diffusers")
BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "patch_attr"}
# Python's and Triton's.
NOT_THEIRS = {
    "_replace",
    "_asdict",
    "_fields",
    "_make",
    "_getframe",
    "_current_frames",
    "_exit",
    "_run_module_as_main",
    "_keep_alive",
    "_shutdown",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def defined_in(tree):
    """The attributes that a file itself defines."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                names.add(name)
            case ast.Subscript(ast.Call(ast.Name("vars")), ast.Constant(name), ast.Store()):
                names.add(name)
            case ast.ClassDef(body=body):
                names |= {each.name for each in body if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)}
                targets = [target for each in body for target in getattr(each, "targets", [])]
                targets += [each.target for each in body if isinstance(each, ast.AnnAssign)]
                names |= {target.id for target in targets if isinstance(target, ast.Name)}
    return names


def imports_in(tree):
    """The dotted path of each name that comes from one of the libraries."""
    paths = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    return {name: path for name, path in paths.items() if path.split(".")[0] in (*LIBRARIES, "unittest")}


def breaches(source, ours=frozenset()):
    """`ours` are private attributes that other files define, as a base class does for `self`."""
    tree = ast.parse(source)
    imported, own = imports_in(tree), defined_in(tree) | NOT_THEIRS

    def is_theirs(node):
        return ast.unparse(node).split(".")[0] in imported

    def is_foreign(owner, name):
        is_inherited = ast.unparse(owner) in ("self", "cls", "super()") and name in ours
        return is_private(name) and (is_theirs(owner) or not (name in own or is_inherited))

    def is_patch(owner):
        return is_theirs(owner) and not ast.unparse(owner).startswith("torch.backends")  # those are settings

    for path in imported.values():
        if any(is_private(part) or part in ("experimental", "mock") for part in path.split(".")):
            yield path
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name, context) if is_foreign(owner, name) or (
                isinstance(context, ast.Store) and is_patch(owner)
            ):
                yield ast.unparse(node)
            case ast.Call(ast.Name("setattr" | "delattr" | "patch_attr"), [owner, *_]) if is_patch(owner):
                yield ast.unparse(node)
            case ast.Call(ast.Name(function), [owner, ast.Constant(str(name)), *_]) if function in BY_NAME:
                yield from [ast.unparse(node)] * is_foreign(owner, name)
            case ast.Compare() if "__version__" in ast.unparse(node):
                yield ast.unparse(node)


def test_private_names_patches_and_version_tests_are_all_in_compat():
    files = [path for path in SOURCE.rglob("*.py") if path.parent != SOURCE / "compat"]
    sources = {str(path.relative_to(SOURCE)): path.read_text("utf-8") for path in files}
    ours = set().union(*(defined_in(ast.parse(source)) for source in sources.values()))
    assert {name: found for name, source in sources.items() if (found := list(breaches(source, ours)))} == {}


@pytest.mark.parametrize(
    "line",
    [
        "torch._C._has_storage(x)",
        "from torch.utils._pytree import tree_map",
        "from torch.library import _scoped_library",
        "import torch._inductor",
        "from unittest import mock",
        "x._version",
        "getattr(model, '_can_compile_fullgraph', False)",
        "torch.compile = ours",
        "patch_attr(torch.nn.Module, '__call__', ours)",
        "torch.__version__ >= '2.13'",
    ],
)
def test_each_kind_is_noticed(line):
    assert list(breaches(f"import torch\n{line}"))
