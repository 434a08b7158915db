"""The names that a release offered, as a listing, and what would break a program that uses them.

A name is offered if its module defines it or lists it in `__all__`, and neither of them has a part
that starts with an underscore. In the listing, a line such as `[sim.run]` starts a module. Each
line below it has a name, or a class and then its members, parted by semicolons. Whatever can be
called has its parameters, in which `=` marks one that has a default.
"""

import ast
import enum
import importlib
import inspect
from inspect import Parameter
from pathlib import Path

PACKAGES = ("rtl", "hccl_compiler", "sim")
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_MADE_BY_PYDANTIC = ("model_config", "model_post_init")


def listing(root):
    """The listing of the checkout at `root`, which must be the one that Python imports."""
    lines = []
    for path in sorted(path for package in PACKAGES for path in (root / package).rglob("*.py")):
        parts = [
            part for part in path.relative_to(root).with_suffix("").parts if part != "__init__"
        ]
        if any(part.startswith("_") for part in parts):
            continue
        module = importlib.import_module(".".join(parts))
        lines.append(f"[{module.__name__}]")
        for name in sorted({*_defined_in(path), *getattr(module, "__all__", ())}):
            if not name.startswith("_") and hasattr(module, name):
                lines.append("; ".join(_entries(name, getattr(module, name))))
    return "\n".join(lines) + "\n"


def read_listing(path: Path):
    """For each module, its dotted names, each with its signature or None."""
    modules = {}
    for line in path.read_text().splitlines():
        if line.startswith("["):
            names = modules[line.strip("[]")] = {}
            continue
        (owner, signature), *members = map(_read_entry, line.split("; "))
        names[owner] = signature
        names.update({f"{owner}.{member}": signature for member, signature in members})
    return modules


def breakage(module, dotted_name, old):
    """Why a call that suited the signature `old` may fail today, or None if all still work."""
    thing = module
    try:
        for name in dotted_name.split("."):
            find = inspect.getattr_static if inspect.isclass(thing) else getattr
            thing = find(thing, name)
    except AttributeError:
        return "is gone"
    if old is None:
        return None
    if not callable(thing):
        return "can no longer be called"
    new = _signature_of(thing)

    every = [p for p in old.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p for p in every if p.default is p.empty]
    old_keywords = {p.name for p in every if p.kind is not p.POSITIONAL_ONLY}
    for given in (every, required):
        for by_position in (_BY_POSITION, (Parameter.POSITIONAL_ONLY,)):
            positional = [p.name for p in given if p.kind in by_position]
            keywords = {p.name: p.name for p in given if p.kind not in by_position}
            try:
                bound = new.bind(*positional, **keywords)
            except TypeError as error:
                return f"no longer takes its arguments: {error}"
            # Each argument's value is its old name, so one that lands elsewhere shows.
            for name, value in bound.arguments.items():
                if isinstance(value, str) and value != name and value in old_keywords:
                    return f"now takes `{name}` where it took `{value}`"
    return None


def _defined_in(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from (each.id for each in ast.walk(target) if isinstance(each, ast.Name))


def _entries(name, thing):
    is_class = inspect.isclass(thing)
    is_called = inspect.isfunction(thing) or (is_class and not issubclass(thing, enum.Enum))
    yield _entry(name, thing) if is_called else name
    if is_class and thing.__module__.split(".")[0] in PACKAGES:
        for member, value in vars(thing).items():
            if not member.startswith("_") and member not in _MADE_BY_PYDANTIC:
                yield _entry(member, value) if inspect.isfunction(value) else member


def _signature_of(thing):
    if inspect.isclass(thing) and not hasattr(thing, "model_fields"):
        # Amaranth's __new__ takes anything, so ask __init__, and leave out its `self`.
        return inspect.Signature(list(inspect.signature(thing.__init__).parameters.values())[1:])
    return inspect.signature(thing)


def _entry(name, thing):
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in _signature_of(thing).parameters.values()
    ]
    return name + str(inspect.Signature(bare)).replace("=Ellipsis", "=")


def _read_entry(entry):
    name, _, parameters = entry.removesuffix(")").partition("(")
    if name == entry:
        return name, None
    return name, inspect.signature(eval(f"lambda {parameters.replace('=', '=...')}: None"))
