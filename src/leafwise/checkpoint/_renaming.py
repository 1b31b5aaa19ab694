"""`load(rename=...)`: give stored fields the names that they have now.

A stored object, such as a result, holds the user's model, perhaps twice, beside parts of its own.
Here each copy of the model has the *address* of the object itself, and those other parts have
none. So a rule reaches every copy alike, and never the object's own `sigma` or `cost`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from leafwise.checkpoint._outline import (
    Branch,
    Entry,
    PythonValue,
    model_parts,
    parts_of,
)
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.tree import Node, has_wildcard, join, key_step, nearest, quoted, select, short_repr

Address = tuple[str, ...]
"""The steps to a value, without those from a stored object to its model."""

_RULES_SHOWN = 10


def checked_rules(rename: Any) -> dict[str, str]:
    """The rules that a user gave."""
    rules = {} if rename is None else rename
    if not isinstance(rules, Mapping) or not all(type(name) is str for name in rules.values()):
        raise LeafwiseTypeError(
            f"rename is {short_repr(rename)}.\n"
            "Map stored paths to the new name of their last part, as in {'**.scale': 'gain'}."
        )
    for selector in rules:
        has_wildcard(selector)  # refuses one that cannot be read
    return dict(rules)


def rename_fields(root: Entry, rules: Mapping[str, str], file: str) -> None:
    """Change the outline. All rules see the stored names, so two fields may swap theirs."""
    if not rules:
        return
    # A field of a result's model is known by its path in the file, and by that in the model.
    views = _SelectableOutline(root, through=True), _SelectableOutline(root, through=False)
    names: dict[Address, str] = {}
    for selector, name in rules.items():
        found = [address for view in views for address in view.addresses(selector)]
        if not found:
            paths = [node.path for node in views[0].root.nodes() if node.path]
            raise LeafwiseValueError(
                f"The rename rule {selector!r} matches no field in {file}.\nWrite the path as it "
                "was stored, or leave the rule out if the file has the new name already. "
                + nearest(selector, paths)
            )
        for address in found:
            if names.setdefault(address, name) != name:
                raise LeafwiseValueError(
                    f"Two rules rename {quoted(_path(address))}, to {names[address]!r} and to "
                    f"{name!r}.\nMake the wider one narrower."
                )
    _apply(root, (), names)


def renaming_advice(stored: Entry, like: Entry) -> str:
    """A sentence for a mismatch in which some container has both lost and gained a named field.

    It spells out the rules only if each has lost just one, as a wrong guess would swap values.
    """
    old, new = _fields(stored), _fields(like)
    changes = {}
    for parent, steps in old.items():
        gone, come = steps - new.get(parent, steps), new.get(parent, steps) - steps
        gone, come = ({step for step in some if step.startswith(".")} for some in (gone, come))
        if gone and come:
            if len(gone) + len(come) > 2:
                example = {f"**{min(gone)}": "new_name"}
                return f" If fields have new names, pass a rule for each, as in rename={example}."
            changes[*parent, *gone] = come.pop()[1:]
    uses = Counter(step for steps in old.values() for step in steps)
    alike = Counter((address[-1], name) for address, name in changes.items())
    rules = {
        f"**{address[-1]}"
        if alike[address[-1], name] == uses[address[-1]]
        else _path(address): name
        for address, name in changes.items()
    }
    if not rules:
        return ""
    shown = dict(list(rules.items())[:_RULES_SHOWN])
    more = ", and so on" * (len(rules) > _RULES_SHOWN)
    return f" If a field only has a new name, pass rename={shown}{more}."


def _path(address: Address) -> str:
    return reduce(join, address, "")


def _branches(entry: Entry, address: Address = ()) -> Iterator[tuple[Address, Branch]]:
    """The user's containers."""
    if not isinstance(entry, Branch):
        return
    if entry.stored is not None:
        for part in model_parts(entry).values():
            yield from _branches(part, address)
        return
    yield address, entry
    for step, child in entry.children.items():
        yield from _branches(child, (*address, step))


def _fields(root: Entry) -> dict[Address, set[str]]:
    found: dict[Address, set[str]] = {}
    for address, branch in _branches(root):  # of a model's copies, the first is the plain one
        found.setdefault(address, set(parts_of(branch)))
    return found


class _SelectableOutline:
    """An outline as a tree for selectors. With `through`, a stored object is just its model."""

    def __init__(self, root: Entry, *, through: bool) -> None:
        self._through = through
        self._fields: dict[Node, Address] = {}
        self.root = self._node(root, "", ())

    def addresses(self, selector: str) -> list[Address]:
        """Those of the fields that a selector names."""
        try:
            matches = select(self.root, selector)
        except LeafwiseValueError:  # it matches nothing here
            return []
        return [self._fields[m.node] for m in matches if m.node in self._fields and not m.indices]

    def _node(self, entry: Entry, path: str, address: Address) -> Node:
        if not isinstance(entry, Branch):
            return Node(None, path, {}, None, 0)
        models = model_parts(entry)
        if models and self._through:
            return self._node(next(iter(models.values())), path, address)
        node = Node([] if entry.kind in ("list", "tuple") else None, path, {}, (), 0)
        for step, model in models.items():
            node.children[step] = self._node(model, join(path, step), address)
        for step, part in () if entry.stored else parts_of(entry).items():
            node.children[step] = self._node(part, join(path, step), (*address, step))
            if step:  # what a wrapper holds has no name of its own
                self._fields[node.children[step]] = (*address, step)
        return node


def _apply(entry: Entry, address: Address, names: Mapping[Address, str]) -> dict[str, str]:
    """Rename at and below an entry. Returns the old and the new steps to each leaf."""
    if not isinstance(entry, Branch):
        return {"": ""}
    moves: dict[str, str] = {}
    if entry.stored is not None:
        for part in model_parts(entry).values():
            moves |= _apply(part, address, names)
        _move_paths(entry, {join("", old): join("", new) for old, new in moves.items()})
        return moves
    own = {step: names[*address, step] for step in parts_of(entry) if (*address, step) in names}
    for step, child in entry.children.items():
        now = key_step(own[step]) if step in own else step
        below = _apply(child, (*address, step), names)
        moves |= {step + old: now + new for old, new in below.items()}
    if own:
        _check_names(entry, address, own)
        _rename_parts(entry, own)
    return moves


def _check_names(branch: Branch, address: Address, names: Mapping[str, str]) -> None:
    sources = defaultdict(list)
    for step in parts_of(branch):
        sources[key_step(names[step]) if step in names else step].append(step)
    for step, name in names.items():
        path = quoted(_path((*address, step)))
        if branch.kind in ("list", "tuple"):
            raise LeafwiseValueError(
                f"{path} is a position in a {branch.kind}, so it has no name to change.\n"
                "End the rule with the name of a field or a key."
            )
        if branch.kind == "model" and not name.isidentifier():
            raise LeafwiseValueError(
                f"{path} is an attribute, which cannot be called {name!r}.\n"
                "Give only the new name of the path's last part."
            )
        if others := [other for other in sources[key_step(name)] if other != step]:
            raise LeafwiseValueError(
                f"{path} and {quoted(_path((*address, others[0])))} would both be called {name!r}."
                "\nGive them different names."
            )


def _rename_parts(branch: Branch, names: Mapping[str, str]) -> None:
    def now(name: str) -> str:
        return names.get(key_step(name), name)

    if branch.keys:
        branch.keys = [names.get(s, k) for s, k in zip(branch.children, branch.keys, strict=True)]
    branch.children = {
        key_step(names[step]) if step in names else step: child
        for step, child in branch.children.items()
    }
    if branch.name:
        branch.static = {now(name): value for name, value in branch.static.items()}
    branch.undeclared = list(map(now, branch.undeclared))
    branch.held_static = list(map(now, branch.held_static))


def _move_paths(branch: Branch, moves: Mapping[str, str]) -> None:
    """Rewrite the model's paths where a stored object holds them as text."""
    assert branch.stored is not None

    def moved(text: str) -> str:
        leaf, bracket, index = text.rpartition("[")  # the name of one entry, such as a[0, 1]
        is_entry = text not in moves and bracket and leaf in moves
        return moves[leaf] + bracket + index if is_entry else moves.get(text, text)

    for pattern in branch.stored.paths:
        for entry in _at(branch, pattern.split(".")):
            if isinstance(entry, PythonValue) and isinstance(entry.code, str):
                entry.code = moved(entry.code)
            elif isinstance(entry, Branch):
                keys = zip(entry.children, entry.keys, strict=False)
                _rename_parts(entry, {s: moved(key) for s, key in keys if isinstance(key, str)})


def _at(entry: Entry, names: list[str]) -> Iterator[Entry]:
    if not names:
        yield entry
    elif isinstance(entry, Branch):
        for step, child in entry.children.items():
            if names[0] == "*" or step == key_step(names[0]):
                yield from _at(child, names[1:])
