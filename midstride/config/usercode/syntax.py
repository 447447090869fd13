"""What can be told of a Python file by parsing it, without running it."""

import ast
from collections.abc import Iterator
from typing import NamedTuple


class Import(NamedTuple):
    """`from ..rig import arm` is Import(["rig", "arm"], 2). The last part may be a name within a module."""

    parts: list[str]
    level: int
    """The number of leading dots."""


def import_time_tree(source: bytes) -> ast.Module:
    """The syntax tree of what a module does when it is imported: without docstrings or its `__main__` block."""
    tree = ast.parse(source)
    for statement in tree.body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            statement.body = []
    for branch in ast.walk(tree):
        body = getattr(branch, "body", None)
        if isinstance(body, list):
            body[:] = [statement for statement in body if not _is_bare_constant(statement)]
    return tree


def imports_in(tree: ast.Module) -> Iterator[Import]:
    """Every import, also those inside functions."""
    for statement in ast.walk(tree):
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                yield Import(alias.name.split("."), 0)
        elif isinstance(statement, ast.ImportFrom):
            package = statement.module.split(".") if statement.module else []
            for alias in statement.names:
                yield Import([*package, alias.name], statement.level)


def strings_in(tree: ast.Module) -> list[str]:
    """Every string literal."""
    return [leaf.value for leaf in ast.walk(tree) if isinstance(leaf, ast.Constant) and isinstance(leaf.value, str)]


def _is_bare_constant(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
