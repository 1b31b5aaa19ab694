"""A file that is not exactly what was saved is refused, saying what is wrong with it."""

import contextlib
import copy
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import unxt
from checkpoint_tools import assert_identical, flip, forge, split
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw
from leafwise.cli import _main


@lw.model
class Line:
    width: object
    profile: object = lw.static(default=("voigt", 2))


TREE = {"line": Line(jnp.arange(3.0)), "n": 3, "x": np.arange(4, dtype="int16")}


@pytest.fixture
def path(tmp_path):
    lw.save(tmp_path / "a", TREE, metadata={"step": 10})
    return tmp_path / "a"


def test_every_flipped_byte_is_refused(path):
    whole = path.read_bytes()
    for position in range(len(whole)):
        path.write_bytes(whole)
        flip(path, position)
        with pytest.raises(lw.LeafwiseError):
            lw.load(path)


def test_flipped_data_is_named_by_path(path):
    flip(path, path.read_bytes().rindex(TREE["x"].tobytes()))
    with pytest.raises(ValueError, match="the data of 'x' does not match its checksum"):
        lw.load(path)
    assert lw.read_metadata(path) == {"step": 10}


def test_a_flip_in_a_large_array_is_refused(path):
    lw.save(path, {"big": jnp.zeros(1 << 18)})
    flip(path, -12345)
    with pytest.raises(ValueError, match="the data of 'big'"):
        lw.load(path)


def test_every_truncation_is_called_one(path):
    whole = path.read_bytes()
    for length in range(9, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"is truncated: it has {length:,} bytes"):
            lw.read_metadata(path)


@given(st.lists(st.tuples(st.integers(0), st.integers(1, 255)), max_size=3), st.integers(0, 40))
def test_random_damage_is_refused_or_harmless(tmp_path_factory, flips, cut):
    path = tmp_path_factory.getbasetemp() / "damaged"
    lw.save(path, TREE)
    size = path.stat().st_size
    for position, mask in flips:
        flip(path, position * 37 % size, mask)
    path.write_bytes(path.read_bytes()[: size - max(0, cut - 30)])
    with contextlib.suppress(lw.LeafwiseError):
        assert_identical(lw.load(path), TREE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"PK\x03\x04" + bytes(100), "not a leafwise checkpoint"),
        (b"\xff" * 8 + b"{}", "not a leafwise checkpoint"),
        (safetensors.numpy.save({"x": np.ones(2)}), "safetensors file with no leafwise manifest"),
        ((10**5).to_bytes(8, "little") + b'{"a":' + b"[" * 10**5, "not valid JSON"),
    ],
    ids=["empty", "zip", "huge header", "safetensors", "deep header"],
)
def test_a_foreign_file_is_called_one(path, content, message):
    path.write_bytes(content)
    with pytest.raises(lw.LeafwiseError, match=message):
        lw.load(path)


def test_appended_bytes_are_refused(path):
    path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(ValueError, match="data that its manifest does not list"):
        lw.load(path)


def test_a_missing_file_and_an_ordinary_folder_are_told_apart(tmp_path):
    with pytest.raises(FileNotFoundError, match="Cannot read .*nothing") as caught:
        lw.load(tmp_path / "nothing")
    assert isinstance(caught.value, lw.LeafwiseError)
    with pytest.raises(ValueError, match="not a leafwise checkpoint"):
        lw.load(tmp_path)


def test_a_newer_format_says_to_upgrade(path):
    header, _, data = split(path)
    forge(path, header, {"format": 2, "anything": []}, data)
    with pytest.raises(ValueError, match="(?s)format 2, and this leafwise reads .* 1.*upgrade"):
        lw.load(path)


def nested(opening, core, closing, depth):
    return opening * depth + core + closing * depth


def array(shape, more=""):
    return f'{{"type":"numpy","dtype":"int8","shape":{shape},"crc32":"00000000"{more}}}'


LIST = '{"type":"list","children":{"[0]":'


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (nested(LIST, '{"type":"none"}', "}}", 201), "200 levels"),
        (nested(LIST, '{"type":"none"}', "}}", 100_000), "nested too deeply"),
        ('{"type":"value","value":' + nested('{"list":[', "1", "]}", 33) + "}", "32 levels"),
        ('{"type":"value","value":' + "9" * 100_000 + "}", "malformed"),
        ('{"type":"value","value":{"unit":["10**9999999999 m"]}}', "unit is too long"),
        ('{"type":"value","value":"' + "x" * 32_000_000 + '"}', "past the limit"),
        ('{"type":"foreign","class":"a","children":{"' + "x" * 10**5 + '":1}}', "10,000"),
        (array([10**6, 10**6]), "disagree"),
        (array([0, 10**30]), "too large"),
        (array([-1]), "at most 32 axes"),
        (array([1] * 33), "at most 32 axes"),
        (array([1], ',"orbax":"../x"'), "not a valid name"),
        (array([1]).replace("int8", "object"), "not a dtype"),
    ],
    ids=lambda value: value[:24],
)
def test_a_manifest_past_a_limit_is_refused(path, tree, message):
    forge(path, {}, f'{{"format":1,"metadata":{{"dict":[]}},"tree":{tree}}}', b"")
    with pytest.raises(lw.LeafwiseError, match=message):
        lw.load(path)


def test_a_huge_shape_allocates_nothing(path):
    header = {"": {"dtype": "I8", "shape": [2**60], "data_offsets": [0, 2**60]}}
    forge(path, header, f'{{"format":1,"metadata":{{"dict":[]}},"tree":{array([2**60])}}}', b"")
    with pytest.raises(ValueError, match="truncated"):
        lw.load(path)


def places(node, route=()):
    items = node.items() if isinstance(node, dict) else enumerate(node)
    for key, item in items:
        yield (*route, key)
        if isinstance(item, dict | list):
            yield from places(item, (*route, key))


def test_a_wrong_type_anywhere_in_a_manifest_gives_no_foreign_error(path, tmp_path, capsys):
    tree = [TREE, jax.random.key(0), unxt.Quantity(1.0, "m"), {2: 1j}, range(2), jnp.float32]
    lw.save(path, tree, metadata={"loss": np.float32(1), "tags": {"a"}})
    header, manifest, data = split(path)
    forged, refused = tmp_path / "forged", 0
    wrong = [None, True, -1, 1e300, "x", [], {}, [[]], {"list": []}, "remove"]
    cases = list(itertools.product(places(manifest), wrong))
    for route, value in cases:
        parent = changed = copy.deepcopy(manifest)
        for key in route[:-1]:
            parent = parent[key]
        parent[route[-1]] = value
        if value == "remove":
            del parent[route[-1]]
        forge(forged, header, changed, data)
        try:
            lw.read_metadata(forged)
        except lw.LeafwiseError:
            refused += 1
            continue
        for like in (None, tree):
            with contextlib.suppress(lw.LeafwiseError):
                lw.load(forged, like)
        assert _main(["inspect", "--json", str(forged)]) == 0
        assert _main(["diff", str(forged), str(path)]) in (0, 1)
    assert refused > len(cases) / 2
