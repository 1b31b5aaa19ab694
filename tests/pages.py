"""Run the code in a Markdown page: `python tests/pages.py PAGE`, from an empty folder.

Python blocks run in order in one namespace. A text block straight after one is what it prints. In
a console block, each `$ leafwise` line is followed by what it prints.
"""

import contextlib
import difflib
import io
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

BLOCK = re.compile(r"^```(python|console)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S)


def outputs(text, name):
    """Yields each block's match, what it should print, and what it printed."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    for block in BLOCK.finditer(text):
        kind, code, expected = block.groups()
        if kind == "python":
            code = "\n" * text.count("\n", 0, block.start(2)) + code
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(code, name, "exec"), vars(module))
            yield block, expected, printed.getvalue()
            continue
        for command, expected in re.findall(r"^\$ leafwise (.*)\n((?:[^$].*\n)*)", code, re.M):
            run = [sys.executable, "-m", "leafwise.cli", *shlex.split(command)]
            done = subprocess.run(run, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            yield block, expected, done.stdout


if __name__ == "__main__":
    page = sys.argv[1]
    del sys.path[0]  # a reader has none of the tests' modules
    for _, expected, printed in outputs(Path(page).read_text(encoding="utf-8"), page):
        if expected is not None and expected.strip() != printed.strip():
            sys.exit("\n".join(difflib.ndiff(expected.splitlines(), printed.splitlines())))
