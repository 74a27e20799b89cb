"""A hash of a user's own code, which has no version number to say when its results change."""

import ast
import functools
import inspect
import textwrap
from typing import Any

from .files import compute_digest

_CONSTANT_TYPES = (bool, int, float, str)


def is_builtin(definition: Any) -> bool:
    """Return whether the class or function `definition` is part of refimpl."""
    return _get_package(definition) == "refimpl"


@functools.cache
def compute_source_hash(root: type) -> str:
    """Return a hash of the class `root`, its base classes, and what they name in their own packages.

    It covers functions, class attributes and upper-case constants, but not refimpl itself, comments or docstrings.
    """
    parts: list[str] = []
    queue: list[Any] = [root]
    for definition in queue:
        texts, references = _inspect_class(definition) if inspect.isclass(definition) else _inspect_function(definition)
        parts += texts
        bases = getattr(definition, "__bases__", ())
        for reference in [*bases, *references]:
            is_code = inspect.isclass(reference) or inspect.isfunction(reference)
            if not is_code or reference in queue or is_builtin(reference):
                continue
            is_user_base = reference in bases and _get_package(reference) not in ("builtins", "torch")
            if is_user_base or _get_package(reference) == _get_package(definition):
                queue.append(reference)
    return compute_digest(*parts)


def _get_package(definition: Any) -> str:
    package = str(definition.__module__).partition(".")[0]
    return "__main__" if package == "__mp_main__" else package  # a spawned process renames the main module


def _inspect_class(definition: type) -> tuple[list[str], list[Any]]:
    """Return the text of the class's constants, and its members."""
    texts = []
    members = []
    for name, member in vars(definition).items():
        if isinstance(member, _CONSTANT_TYPES) and not name.startswith("__"):
            texts.append(f"{name} = {member!r}")
        elif isinstance(member, property):
            members.append(member.fget)
        elif isinstance(member, functools.cached_property):
            members.append(member.func)
        elif not name.startswith("__annotate"):
            members.append(inspect.unwrap(member))
    return texts, members


def _inspect_function(function: Any) -> tuple[list[str], list[Any]]:
    """Return the text of the function and of the constants that it names, and the other globals that it names."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # generated code, or a lambda inside a longer statement
        return [], []
    texts = []
    references = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            del node.body[0]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            if inspect.ismodule(module := function.__globals__.get(node.value.id)):
                references.append(getattr(module, node.attr, None))
        elif isinstance(node, ast.Name):
            value = function.__globals__.get(node.id)
            if node.id.isupper() and isinstance(value, _CONSTANT_TYPES):
                texts.append(f"{node.id} = {value!r}")
            references.append(inspect.unwrap(value))
    return [ast.unparse(tree), *texts], references
