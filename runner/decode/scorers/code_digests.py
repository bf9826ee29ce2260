"""Digests of the Python code behind a score, which comments and formatting do not change."""

import ast
import collections
import contextlib
import hashlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator

from predictor.models import params_text

# With these, code can reach a global that it does not name.
_REFLECTION = {"globals", "locals", "vars", "eval", "exec"}
_CLASS_IN_PARAMS = re.compile(r"\btype/([\w.]+)/(\w+)")
_OUR_PACKAGES = ("heartbeat", "predictor", "runner")


def of_module(source: str) -> str:
    statements = _statements(source)
    return _digest(source if statements is None else _text(statements))


def of_function(source: str, name: str) -> str:
    """Of the function's own definition, or of the whole text if the module has none."""
    found = [each for each in _statements(source) or [] if getattr(each, "name", None) == name]
    return _digest(ast.unparse(found[-1]) if found else source)


def of_what_it_reaches(source: str, name: str) -> str:
    """Of all of a module that can bear on its function `name`.

    That leaves out the `if __name__ == "__main__"` block, and the literal constants and plain
    functions that nothing else mentions. So a scorer may share its file with the trainer.
    """
    if (statements := _statements(source)) is None:
        return _digest(source)
    return _digest(_text(_reached(statements, {name}, _inertly_defined)[0]))


def classes_in(params: str) -> list[tuple[str, str]]:
    """The module and the name of each class in Lingvo's params that can alter an output."""
    return _CLASS_IN_PARAMS.findall("\n".join(params_text.parse(params).values()))


def of_a_model(roots: Iterable[tuple[str, str]]) -> dict[str, str]:
    """By module, the digest of the user's code that these imported classes or functions reach.

    `roots` are pairs of a module and a name. A class's `Params` is left out, since the params
    themselves are compared and training settings may change.
    """
    wanted: dict[str, set[str]] = collections.defaultdict(set)
    pending = [(module, {name}) for module, name in roots]
    found = {}
    while pending:
        module, names = pending.pop()
        if names <= wanted[module]:
            continue
        wanted[module] |= names
        if not (statements := _statements(_source_of_the_users(module))):
            continue
        for each in statements:
            if isinstance(each, ast.ClassDef):
                each.body = [part for part in each.body if getattr(part, "name", "") != "Params"]
        kept, mentioned = _reached(statements, wanted[module], _defined_in_a_model)
        found[module] = _digest(_text(kept))
        pending += _imported_by(kept, sys.modules[module].__package__, mentioned)
    return found


def _source_of_the_users(name: str) -> str:
    """The text of an imported module. It is empty unless the module is the user's own."""
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    package = name.partition(".")[0]
    is_installed = "site-packages" in path or "dist-packages" in path
    if path and not (is_installed or package in (*_OUR_PACKAGES, *sys.stdlib_module_names)):
        with contextlib.suppress(OSError, TypeError):
            return inspect.getsource(sys.modules[name])
    return ""


def _imported_by(
    statements: list[ast.stmt], package: str | None, mentioned: set[str]
) -> Iterator[tuple[str, set[str]]]:
    """Each module that the statements may import, with the names that they may take from it."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, mentioned) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield module, mentioned if alias.name == "*" else {alias.name}
                yield f"{module}.{alias.name}", mentioned


def _reached(
    statements: list[ast.stmt], names: set[str], defined_by: Callable[[ast.stmt], set[str]]
) -> tuple[list[ast.stmt], set[str]]:
    """The statements that can bear on `names`, and every name that those statements mention.

    A statement for which `defined_by` gives no names always counts.
    """
    statements = [each for each in statements if not _is_main_block(each)]
    defined, mentioned = list(map(defined_by, statements)), set(names)
    while True:
        kept = [
            statement
            for statement, its in zip(statements, defined, strict=True)
            if not its or its & mentioned
        ]
        nodes = [node for statement in kept for node in ast.walk(statement)]
        variables = {node.id for node in nodes if isinstance(node, ast.Name)}
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        # A logger's name is the usual use of `__name__`, and `sys.modules` the one that reflects.
        if variables & _REFLECTION or ("__name__" in variables and "modules" in attributes):
            variables = variables.union(*defined)
        if variables | attributes <= mentioned:
            return kept, mentioned
        mentioned |= variables | attributes


def _defined_in_a_model(statement: ast.stmt) -> set[str]:
    """A model's file gains imports and variants all the time, which count only where used."""
    if isinstance(statement, ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        names = {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
        return set() if "*" in names else names
    return _inertly_defined(statement)


def _inertly_defined(statement: ast.stmt) -> set[str]:
    """The names that the statement defines, if running it does nothing else."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return {"__doc__"}
    if isinstance(statement, ast.FunctionDef) and not statement.decorator_list:
        return {statement.name}
    if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant):
        names = {target.id for target in statement.targets if isinstance(target, ast.Name)}
        return names if len(names) == len(statement.targets) else set()
    return set()


def _is_main_block(statement: ast.stmt) -> bool:
    return (
        isinstance(statement, ast.If)
        and not statement.orelse
        and ast.unparse(statement.test) == "__name__ == '__main__'"
    )


def _statements(source: str) -> list[ast.stmt] | None:
    """None if this Python cannot parse it, as when `--scorer_python` is a newer one."""
    try:
        return ast.parse(source).body
    except (SyntaxError, ValueError):
        return None


def _text(statements: list[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))


def _digest(code: str) -> str:
    return hashlib.sha256(code.encode(errors="replace")).hexdigest()[:16]
