"""Install a wheel, sdist or URL into an empty environment, and run the README's example there."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

NATIVE_BY_DEFAULT = """
import leafwise as lw, numpy as np
evaluator = lw.fit(lambda a: a - np.arange(5.0), 1.0).evaluator
assert evaluator == "native", evaluator
"""

if __name__ == "__main__":
    root, source = Path(__file__).parents[1], sys.argv[1]
    source = Path(source).resolve() if Path(source).exists() else source
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder) / "env", with_pip=True)
        programs = Path(folder) / "env" / "bin"
        for command in (
            [programs / "python", "-m", "pip", "install", "--quiet", source],
            [programs / "python", root / "tests" / "pages.py", root / "README.md"],
            [programs / "python", "-c", NATIVE_BY_DEFAULT],
            [programs / "leafwise", "--version"],
        ):
            subprocess.run(command, cwd=folder, check=True)
