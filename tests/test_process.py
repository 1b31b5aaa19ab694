"""Trees, calls and files leave the process as they found it, and work in a forked one."""

import pytest
from checkpoint_tools import run_python

SETTINGS = """
import asyncio, gc, logging, os, signal, sys, warnings
import jax, jax.numpy as jnp, numpy as np

def settings():
    os.umask(umask := os.umask(0))
    return {
        "numpy": (np.geterr(), np.get_printoptions(), np.random.get_state()[1].tolist()),
        "hooks": (sys.getprofile(), sys.gettrace(), sys.excepthook, warnings.showwarning),
        "python": (sys.getrecursionlimit(), gc.isenabled(), gc.get_threshold(), sys.stdout),
        "system": (umask, os.getcwd(), signal.getsignal(signal.SIGINT), dict(os.environ)),
        "logging": (list(logging.root.handlers), logging.root.level),
        "asyncio": asyncio.run,
        "jax": dict(jax.config.values),
        "our warnings": [f for f in warnings.filters if issubclass(UserWarning, f[2])],
    }

tree = {"w": jnp.ones(2)}
before = settings()
import leafwise as lw

def check(name):
    print(*(f"{name}: {key}" for key, now in settings().items() if now != before[key]), end="")

check("import")
f = lw.compile_tree(lambda t: t["w"].sum())
f(tree), lw.audit(f, tree), repr(lw.describe(tree)), lw.Parameterization(tree).to_vector(tree)
check("calls")
lw.export(sys.argv[1] + "/f", f, tree)
lw.load_export(sys.argv[1] + "/f")(tree)
check("export")
for sharded in (False, True):
    series = lw.CheckpointSeries(sys.argv[1], keep=1)
    series.save(int(sharded), tree, sharded=sharded)
    series.load()
    check(f"{sharded=}")
"""


@pytest.mark.slow
def test_no_setting_of_the_process_changes(tmp_path):
    assert run_python(SETTINGS, tmp_path) == ""


FORK = """
import os, signal, sys, threading, warnings
import numpy as np
import leafwise as lw
from leafwise.programs import Cache

warnings.simplefilter("ignore")
cache, began, forked = Cache(2), threading.Event(), threading.Event()
threading.Thread(target=cache.get, args=("key", lambda: began.set() or forked.wait())).start()
began.wait()
tree = {"w": np.ones(10**6), "fit": lw.fit(lambda m: m - np.float32([1, 2]), 0.0)}
series = lw.CheckpointSeries(sys.argv[1], keep=1)
series.save(1, tree)
if not os.fork():
    signal.alarm(60)
    series.save(2, series.load()[1])
    print(cache.get("key", lambda: "made"), flush=True)
    os._exit(0)
forked.set()
print(os.wait()[1], series.steps, lw.diff(series.load()[1], tree))
"""


@pytest.mark.slow
def test_a_forked_process_saves_and_loads_and_waits_for_no_lost_thread(tmp_path):
    assert run_python(FORK, tmp_path) == "made\n0 (2,) []\n"
