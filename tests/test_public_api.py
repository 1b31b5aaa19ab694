"""Whatever `public_api.txt` lists must keep working: add to it, and never take away."""

import inspect
import pkgutil
from pathlib import Path

import leafwise as lw

MADE_BY_LEAFWISE = {"CompiledFunction", "Description", "FitResult", "Packed", "Plan", "Status"}


def signature(function):
    def bare(parameter):
        plain = type(parameter.default) in (bool, int, float, str, tuple, type(None))
        default = parameter.default if plain or parameter.default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(map(bare, inspect.signature(function).parameters.values())))


def public_values():
    for name in sorted(lw.__all__):
        value = getattr(lw, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{member}", getattr(value, member)) for member in value.__all__)
        else:
            yield name, value


def surface():
    for name, value in public_values():
        if not isinstance(value, type):
            yield name + signature(value)
            continue
        made = name in MADE_BY_LEAFWISE or issubclass(value, Exception)
        yield name + ("" if made else signature(value))
        ours = [cls for cls in value.__mro__ if cls.__module__.startswith("leafwise")]
        members = {m for cls in ours for m in (*vars(cls), *inspect.get_annotations(cls))}
        for member in sorted(m for m in members if not m.startswith("_")):
            found = getattr(value, member, None)
            if isinstance(found, lw.Status):
                yield f"{name}.{member} = {found.value}"
            else:
                is_method = inspect.isfunction(found) or inspect.ismethod(found)
                yield f"{name}.{member}{signature(found) if is_method else ''}"


def test_names_and_signatures_are_as_pinned():
    assert list(surface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_nothing_else_looks_public():
    layers = {"data", "checkpoint", "cli", "errors", "fitting", "nodes", "params", "plans", "tree"}
    layers |= {"curves", "exports", "functions", "programs", "solvers"}
    inner = {
        "drivers",
        "evaluators",
        "inference",
        "native",
        "objectives",
        "reference",
        "results",
        "tracing",
    }
    assert {name for name in dir(lw) if not name.startswith("_")} - layers == set(lw.__all__)
    modules = (
        module.name.split(".")[-1] for module in pkgutil.walk_packages(lw.__path__, "leafwise.")
    )
    assert {name for name in modules if not name.startswith("_")} == layers | inner | {"shapes"}
