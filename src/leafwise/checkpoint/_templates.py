"""Let a model in `like` stand for a stored object that holds one, such as the result of its fit.

The model supplies only what a file cannot: classes and functions. Every value is the stored one,
in its stored shape and unit, since a result's errors describe exactly those.
"""

from collections import OrderedDict
from dataclasses import replace

from leafwise.checkpoint._aligning import same_class
from leafwise.checkpoint._building import Classes, obstacles
from leafwise.checkpoint._outline import Array, Branch, Entry, is_setting, model_parts
from leafwise.checkpoint._raw import key_of_step
from leafwise.errors import LeafwiseValueError
from leafwise.tree import NUMPY_TYPES, join, quoted


def with_stored_objects(stored: Entry, like: Entry, classes: Classes, path: str = "") -> Entry:
    """The outline of `like`, with each such model replaced by a template for the whole object."""
    if not isinstance(stored, Branch):
        return like
    if stored.stored is not None and stored.stored.models:
        if is_setting(like):  # compared as a whole
            return like
        was, model = _model_of(stored), _model_of(like)
        if not _is_alike(was, model):
            return like
        return _template(stored, was, model, classes, path)
    if isinstance(like, Branch):
        for step in stored.children.keys() & like.children.keys():
            pair = stored.children[step], like.children[step]
            like.children[step] = with_stored_objects(*pair, classes, join(path, step))
    return like


def _model_of(entry: Entry) -> Entry:
    parts = model_parts(entry) if isinstance(entry, Branch) else {}
    return _model_of(next(iter(parts.values()))) if parts else entry


def _is_alike(stored: Entry, like: Entry) -> bool:
    """Whether `like` was meant as this model, even if it does not match in every part."""
    if isinstance(stored, Branch) and isinstance(like, Branch):
        return same_class(stored, like) or not stored.children.keys().isdisjoint(like.children)
    return not isinstance(stored, Branch) and not isinstance(like, Branch)


def _template(stored: Branch, was: Entry, model: Entry, classes: Classes, path: str) -> Branch:
    """`was` is the model as the file has it, and `model` as `like` does."""
    parts, children = model_parts(stored), dict(stored.children)
    for step, child in stored.children.items():
        where = join(path, step)
        if step not in parts:
            _prepare(child, classes, where)
        elif isinstance(child, Branch) and child.stored is not None:
            children[step] = _template(child, was, model, classes, where)
        else:
            like = _joined(child, was, model, classes, where)
            children[step] = _around(child, like, classes, where)
    # Without its children, so that only its own version is in question.
    bare = replace(stored, children={})
    _prepare(bare, classes, path)
    return replace(stored, children=children, make=bare.make)


def _joined(stored: Entry, was: Entry, model: Entry, classes: Classes, path: str) -> Entry:
    """The fit beneath a curve may hold the curve's parts beside the noise, in an ordered dict."""
    if not (isinstance(stored, Branch) and isinstance(was, Branch) and isinstance(model, Branch)):
        return model
    others = {step: child for step, child in stored.children.items() if step not in was.children}
    if not others:
        return model
    for step, child in others.items():
        _prepare(child, classes, join(path, step))
    children = model.children | others
    keys = list(map(key_of_step, children))
    return Branch(stored.kind, children, make=lambda xs: OrderedDict(zip(keys, xs, strict=True)))


def _around(stored: Entry | None, like: Entry, classes: Classes, path: str) -> Entry:
    """A copy of `like` around the stored leaves. What does not match is left for `Matching`."""
    # A curve as it was given has None for what was to be guessed.
    is_open = isinstance(like, Branch) and like.kind == "none"
    if is_open and stored is not None and not obstacles(stored, classes):
        return stored
    if isinstance(stored, Branch) and isinstance(like, Branch):
        if stored.stored is not None or like.stored is not None:
            return with_stored_objects(stored, like, classes, path)
        children = {
            step: _around(stored.children.get(step), child, classes, join(path, step))
            for step, child in like.children.items()
        }
        return replace(like, children=children)
    if stored is None or isinstance(stored, Branch) or isinstance(like, Branch):
        return like
    if stored.unit == like.unit:
        stored.make = like.make
    if obstacles(stored, classes):  # such as a function
        return like
    # As anywhere, a NumPy array in `like` keeps 64-bit data whole when x64 is off.
    in_numpy = isinstance(stored, Array) and isinstance(like.value, NUMPY_TYPES)
    return replace(stored, value=like.value) if in_numpy else stored


def _prepare(entry: Entry, classes: Classes, path: str) -> None:
    """Make a stored part its own template."""
    for reason in obstacles(entry, classes, path):
        raise LeafwiseValueError(f"Cannot rebuild {quoted(path)}: {reason}")
