"""Digests of a scorer's Python code, which comments and formatting do not change."""

import ast
import hashlib

# With these, code can reach a global that it does not name.
_REFLECTION = {"globals", "locals", "vars", "eval", "exec", "__name__"}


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
    statements = [each for each in statements if not _is_main_block(each)]
    defined = [_inertly_defined(each) for each in statements]
    mentioned = {name}
    while True:
        kept = [
            statement
            for statement, names in zip(statements, defined, strict=True)
            if not names or names & mentioned
        ]
        nodes = [node for statement in kept for node in ast.walk(statement)]
        variables = {node.id for node in nodes if isinstance(node, ast.Name)}
        if variables & _REFLECTION:
            return _digest(_text(statements))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        if variables | attributes <= mentioned:
            return _digest(_text(kept))
        mentioned |= variables | attributes


def _inertly_defined(statement: ast.stmt) -> set[str]:
    """The names that the statement defines, if running it does nothing else."""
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
