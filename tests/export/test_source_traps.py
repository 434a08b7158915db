"""Mistakes that Amaranth accepts in silence."""

import ast
from pathlib import Path

import rtl

STATEMENTS = {"eq", "If", "Elif", "Else", "Switch", "Case", "Default", "FSM", "State"}


def traps(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            yield node.lineno  # postponed annotations leave a Struct with no fields
        is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        if is_call and getattr(node.value.func, "attr", None) in STATEMENTS:
            yield node.lineno  # a statement that is added to no domain does nothing


def test_the_rtl_has_none():
    assert list(traps("from __future__ import annotations\nx.eq(y)\nm.d.comb += x.eq(y)")) == [1, 2]
    paths = list(Path(rtl.__file__).parent.rglob("*.py"))
    assert [(path, line) for path in paths for line in traps(path.read_text())] == []
