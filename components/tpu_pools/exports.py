"""Lazy exports, listed once: in the package's `__init__.pyi`, where type checkers look.

A Pulumi run is three processes that each need only a part, and the light install has no Pulumi.
"""

import ast
from collections.abc import Callable
from importlib import import_module
from pathlib import Path


def lazy_exports(
    package: str, init_file: str
) -> tuple[Callable[[str], object], Callable[[], list[str]], list[str]]:
    """The package's `__getattr__`, `__dir__` and `__all__`."""
    stub = ast.parse(Path(init_file).with_suffix(".pyi").read_bytes())
    modules = {
        alias.name: statement.module
        for statement in stub.body
        if isinstance(statement, ast.ImportFrom) and statement.module
        for alias in statement.names
    }

    def get(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(modules[name]), name)

    return get, lambda: list(modules), sorted(modules)
