"""Run a script in two real processes that `jax.distributed` joins on the loopback interface."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

TIMEOUT = 180

_PRELUDE = """
import os
import sys
import jax

# JAX's CPU collectives announce their connections on descriptor 1, so print elsewhere.
sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)

_address, _index, _devices, _script = sys.argv[1:5]
del sys.argv[1:5]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", int(_devices))
jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(
    coordinator_address=_address,
    coordinator_bind_address=_address,
    num_processes=2,
    process_id=int(_index),
    cluster_detection_method="deactivate",
)
exec(compile(_script, "<script>", "exec"))
"""


def run_two_processes(script, *args, devices_each=2):
    """The two stdouts of the source text `script`, which finds `args` in `sys.argv[1:]`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # A proxy would take the coordinator's traffic off the loopback interface.
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with ExitStack() as stack:
        files = [[stack.enter_context(tempfile.TemporaryFile("w+")) for _ in "oe"] for _ in "01"]
        processes = []
        for index, (out, err) in enumerate(files):
            arguments = map(str, (address, index, devices_each, script, *args))
            command = [sys.executable, "-c", _PRELUDE, *arguments]
            processes.append(subprocess.Popen(command, stdout=out, stderr=err, env=env))
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)
        codes = _wait(processes)
        outputs = [[_read(file) for file in pair] for pair in files]
    assert codes == [0, 0], "\n".join(
        f"--- process {index}: {'unfinished' if code is None else f'exit {code}'}\n{out}{err}"
        for index, (code, (out, err)) in enumerate(zip(codes, outputs, strict=True))
    )
    return tuple(out for out, _ in outputs)


def _wait(processes):
    """Exit codes, as soon as one fails: the other would wait for it in vain."""
    deadline = time.monotonic() + TIMEOUT
    while True:
        codes = [process.poll() for process in processes]
        if any(codes) or None not in codes or time.monotonic() > deadline:
            return codes
        time.sleep(0.05)


def _read(file):
    file.seek(0)
    return file.read()
