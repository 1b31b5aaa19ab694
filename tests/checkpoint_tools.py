"""What the tests of checkpoints and of the command share. It follows the format's specification."""

import json
import subprocess
import sys
import zlib

import jax
import numpy as np

import leafwise as lw


def assert_identical(found, expected):
    """The same structure, and leaves of the same types with the same bits."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b)
        if isinstance(b, jax.Array):
            assert jax.typeof(a).update(sharding=None) == jax.typeof(b).update(sharding=None)
            if not isinstance(b.dtype, np.dtype):
                a, b = jax.random.key_data(a), jax.random.key_data(b)
        if hasattr(b, "dtype") and not callable(b):
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
            assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
        else:
            assert repr(a) == repr(b)


def round_trip(folder, tree, like=None, sharded=False):
    path = folder / ("folder" if sharded else "file.safetensors")
    lw.save(path, tree, sharded=sharded)
    return lw.load(path, like)


def split(path):
    """A file's header, its manifest and its data."""
    raw = path.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:end])
    return header, json.loads(header["__metadata__"]["leafwise"]), raw[end:]


def forge(path, header, manifest, data):
    """Write a file whose manifest, a dict or its text, has the right checksum."""
    if isinstance(manifest, dict):
        manifest = json.dumps({key: v for key, v in manifest.items() if key != "crc32"})
    sealed = f'{{"crc32":"{zlib.crc32(manifest[1:].encode()):08x}",{manifest[1:]}'
    text = json.dumps({**header, "__metadata__": {"leafwise": sealed}}).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def flip(path, position, mask=0x01):
    raw = bytearray(path.read_bytes())
    raw[position] ^= mask
    path.write_bytes(raw)


def flip_within(folder, data):
    """Flip a byte of `data` in each file of a folder that holds it."""
    files = [file for file in folder.rglob("*") if file.is_file() and data in file.read_bytes()]
    assert files
    for file in files:
        flip(file, file.read_bytes().index(data) + 1)


def run_python(script, *args):
    """The output of a script run in a fresh process, on one device and with x64 off."""
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, args)], capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
