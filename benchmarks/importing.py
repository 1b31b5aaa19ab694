"""What importing leafwise adds to importing JAX, and a whole script that fits one small curve."""

import compileall
import statistics
import subprocess
import sys
from pathlib import Path

from harness import duration, race, report

import leafwise

IMPORT = """
import time, jax
start = time.perf_counter()
import leafwise
print(time.perf_counter() - start)
"""

SMALL_FIT = """
import numpy as np

def decay(t, amount=1.0, rate=1.0, floor=0.0):
    return amount * np.exp(-rate * t) + floor

t = np.linspace(0, 5, 50)
y = np.random.default_rng(0).normal(decay(t, 3, 0.7, 0.2), 0.05)
"""
BY_LEAFWISE = """
import leafwise as lw
result = lw.fit_curve(decay, t, y)
print(result)
print(result.values["rate"])
"""
BY_LMFIT = """
import lmfit
result = lmfit.Model(decay).fit(y, t=t)
print(result.fit_report())
print(result.params["rate"].value)
"""


def last_number(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    return float(done.stdout.split()[-1])


if __name__ == "__main__":
    compileall.compile_dir(Path(leafwise.__file__).parent, quiet=1)  # as an installer does
    seconds = statistics.median(last_number(IMPORT) for _ in range(7))
    report("import leafwise, after JAX (seconds)", "", seconds, at_most=0.15)

    scripts = [lambda tail=tail: last_number(SMALL_FIT + tail) for tail in (BY_LEAFWISE, BY_LMFIT)]
    assert abs(scripts[0]() - scripts[1]()) < 1e-5
    ours, theirs = race(*scripts)
    measured = f"{duration(ours)} against {duration(theirs)}"
    report("a script that fits one small curve, over lmfit's", measured, ours / theirs, at_most=1)
