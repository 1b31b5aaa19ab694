"""Saving and loading against Orbax and Equinox, and the memory that a 2 GB tree takes.

Usage: python benchmarks/checkpoints.py

Files go to the temporary folder (TMPDIR), which should be on a disk, and are read from the page
cache. Each peer runs with its defaults, and loads into a template.
"""

import gc
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import orbax.checkpoint as ocp
import psutil
from harness import duration, race, report

import leafwise as lw


def make_tree(count, elements):
    rng = np.random.default_rng(0)
    return {f"w{i}": jax.device_put(rng.random(elements, "float32")) for i in range(count)}


def compare(case, ours, theirs, at_least):
    measured = f"{duration(ours)} against {duration(theirs)}"
    report(case, measured, theirs / ours, at_least=at_least)


def speed(name, tree, folder, *, rounds, at_least, equinox_at_least=None):
    file, other, plain = folder / "leafwise", folder / "orbax", folder / "equinox.eqx"
    with ocp.StandardCheckpointer() as orbax:

        def orbax_save():
            orbax.save(other, tree, force=True)
            orbax.wait_until_finished()

        ours, theirs = race(lambda: lw.save(file, tree), orbax_save, rounds=rounds)
        compare(f"{name}: save, times faster than Orbax", ours, theirs, at_least)

        eqx.tree_serialise_leaves(plain, tree)
        loads = [
            lambda: lw.load(file),
            lambda: lw.load(file, tree),
            lambda: orbax.restore(other, tree),
            lambda: eqx.tree_deserialise_leaves(plain, tree),
        ]
        for load in loads:
            assert lw.diff(load(), tree) == []
        # Several calls in a row, or chance would decide who pays for a full garbage collection.
        alone, like, theirs, equinox = race(*loads, calls=4, rounds=rounds)
    for how, ours in (("load", alone), ("load with like", like)):
        compare(f"{name}: {how}, times faster than Orbax", ours, theirs, at_least)
        compare(f"{name}: {how}, times faster than Equinox", ours, equinox, equinox_at_least)


def peak_growth(function):
    """The most resident memory that a call adds, in bytes, and what it returns."""
    gc.collect()  # or memory that is freed meanwhile would hide the growth
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = jax.block_until_ready(function())
    finally:
        done.set()
        watcher.join()
    return max(*samples, process.memory_info().rss) - samples[0], result


def memory(action, form, path):
    """Runs in a process of its own, so that no earlier allocation is reused."""
    count, elements = 16, 2**25
    size = count * elements * 4
    jax.block_until_ready(jax.device_put(0.0))
    if action == "save":
        tree = jax.block_until_ready(make_tree(count, elements))
        extra, _ = peak_growth(lambda: lw.save(path, tree, sharded=form == "folder"))
    else:
        growth, tree = peak_growth(lambda: lw.load(path))
        extra = growth - size
        assert lw.diff(tree, make_tree(count, elements)) == []
    case = f"2 GB {form}: extra copies in memory to {action}"
    report(case, f"{extra / 1e6:.0f} MB beyond the tree", extra / size, at_most=1)


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        small, large = make_tree(2000, 64), make_tree(64, 2**20)
        speed("2,000 small arrays", small, folder, rounds=5, at_least=10, equinox_at_least=1)
        speed("64 arrays of 4 MB", large, folder, rounds=7, at_least=1)
    for form in ("file", "folder"):
        with tempfile.TemporaryDirectory() as temporary:
            for action in ("save", "load"):
                command = [sys.executable, __file__, action, form, f"{temporary}/checkpoint"]
                subprocess.run(command, check=True)


if __name__ == "__main__":
    memory(*sys.argv[1:]) if len(sys.argv) > 1 else main()
