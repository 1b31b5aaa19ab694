"""What importing leafwise adds to importing JAX."""

import compileall
import statistics
import subprocess
import sys
from pathlib import Path

from harness import report

import leafwise

SCRIPT = """
import time, jax
start = time.perf_counter()
import leafwise
print(time.perf_counter() - start)
"""

if __name__ == "__main__":
    compileall.compile_dir(Path(leafwise.__file__).parent, quiet=1)  # as an installer does
    command = [sys.executable, "-c", SCRIPT]
    runs = [
        float(subprocess.run(command, capture_output=True, check=True).stdout) for _ in range(7)
    ]
    report("import leafwise, after JAX (seconds)", "", statistics.median(runs), at_most=0.15)
