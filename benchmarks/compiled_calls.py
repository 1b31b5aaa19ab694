"""The cost of a warm compiled call, of packing and of a rebuild, and the memory of many plans.

Run with `python benchmarks/compiled_calls.py`. Trees are nested classes that each hold four small
arrays and two static values.
"""

import dataclasses
import gc
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import stringjax_tools
from harness import duration, race, report

import leafwise as lw

SIZES = {4: 2000, 100: 200, 1000: 20}  # leaves: calls per round
ROUNDS = 15


@lw.model
class Model:
    a: jax.Array
    b: jax.Array
    c: jax.Array
    d: jax.Array
    parts: tuple
    name: str = lw.static()
    order: int = lw.static()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Dataclass:
    a: jax.Array
    b: jax.Array
    c: jax.Array
    d: jax.Array
    parts: tuple
    name: str = dataclasses.field(metadata={"static": True})
    order: int = dataclasses.field(metadata={"static": True})


class Equinox(eqx.Module):
    a: jax.Array
    b: jax.Array
    c: jax.Array
    d: jax.Array
    parts: tuple
    name: str = eqx.field(static=True)
    order: int = eqx.field(static=True)


def plain_class(policy):
    class Plain:
        def __init__(self, a, b, c, d, parts, name, order):
            self.a, self.b, self.c, self.d = a, b, c, d
            self.parts, self.name, self.order = parts, name, order

    return policy(static_keys=("order",)).register(Plain)


def build(cls, leaves):
    """A tree of `leaves / 4` objects, each with up to six others nested in it."""
    values = itertools.count()

    def node(i):
        arrays = [jnp.asarray(np.full(3, next(values) / leaves, np.float32)) for _ in range(4)]
        below = range(6 * i + 1, min(6 * i + 7, leaves // 4))
        return cls(*arrays, tuple(map(node, below)), "part", 2)

    return node(0)


def reduce(tree):
    return jnp.sum(jnp.stack(jax.tree.leaves(tree)))


def update(tree):
    return jax.tree.map(lambda leaf: 0.5 * leaf + 1, tree)


def check_equal(*results):
    first, *others = (np.stack(jax.tree.leaves(result)) for result in results)
    for other in others:
        np.testing.assert_allclose(other, first, rtol=1e-5)


def against(ours, theirs):
    return f"{duration(ours)} against {duration(theirs)}"


def warm_calls():
    wrappers = (lw.compile_tree, jax.jit, eqx.filter_jit)
    for (leaves, calls), function in itertools.product(SIZES.items(), (reduce, update)):
        trees = [build(cls, leaves) for cls in (Model, Dataclass, Equinox)]
        runs = [
            lambda f=wrap(function), tree=tree: f(tree)  # noqa: B008
            for wrap, tree in zip(wrappers, trees, strict=True)
        ]
        check_equal(*(run() for run in runs))
        ours, bare, equinox = race(*runs, calls=calls, rounds=ROUNDS)
        case = f"{function.__name__}, {leaves} leaves"
        report(f"{case}: time over jax.jit's", against(ours, bare), ours / bare, at_most=1.5)
        report(
            f"{case}: speed-up over equinox.filter_jit",
            against(ours, equinox),
            equinox / ours,
            at_least=2.5 if leaves == 4 else 1,
        )


def packed_step():
    packed, tree = lw.pack(build(Model, 1000)), build(Dataclass, 1000)
    by_leaf = lw.compile_tree(lambda state: lw.pack(update(state.unpack())))
    by_buffer, bare = lw.compile_tree(update), jax.jit(update)
    check_equal(bare(tree), by_leaf(packed).unpack(), by_buffer(packed).unpack())
    runs = lambda: by_leaf(packed), lambda: by_buffer(packed), lambda: bare(tree)
    *times, unpacked = race(*runs, calls=50, rounds=ROUNDS)
    for how, ours in zip(("unpack, update, pack", "update the buffer"), times, strict=True):
        case = f"1000 leaves, {how}: speed-up over jax.jit"
        report(case, against(ours, unpacked), unpacked / ours, at_least=10)


def rebuilds():
    def rebuild(tree):
        leaves, structure = jax.tree.flatten(tree)
        structure.unflatten(leaves)

    classes = [plain_class(library.PytreePolicy) for library in (lw, stringjax_tools)]
    for leaves, calls in SIZES.items():
        trees = [build(cls, leaves) for cls in classes]
        check_equal(*(jax.tree.map(lambda leaf: leaf, tree) for tree in trees))
        runs = (lambda tree=tree: rebuild(tree) for tree in trees)
        ours, theirs = race(*runs, calls=calls, rounds=ROUNDS)
        case = f"rebuild, {leaves} leaves: speed-up over stringjax_tools"
        report(case, against(ours, theirs), theirs / ours, at_least=1.5)


def megabytes_after(function, sizes):
    for size in sizes:
        assert function(np.ones(size, np.float32)).item() == size
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def memory():
    """What growth remains is JAX's own bounded cache of traces of the jax.numpy functions used."""

    def norm(x):
        return jnp.sum(x * x)

    ours, bare = lw.compile_tree(norm, max_plans=8), jax.jit(norm)
    early, late = megabytes_after(ours, range(1, 101)), megabytes_after(ours, range(101, 1001))
    report(
        "max_plans=8: memory after 1000 shapes over that after 100",
        f"{late:.0f} MB against {early:.0f} MB",
        late / early,
        at_most=1.1,
    )
    kept = (megabytes_after(bare, range(1001, 1101)) - late) / 100
    grown = (late - early) / 900
    measured = f"{grown * 1e3:.0f} kB against {kept * 1e3:.0f} kB"
    report("max_plans=8: growth per shape over jax.jit's", measured, grown / kept)


if __name__ == "__main__":
    memory()
    warm_calls()
    packed_step()
    rebuilds()
