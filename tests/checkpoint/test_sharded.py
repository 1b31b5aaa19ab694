"""Folders of shards, written by one process or two, and read on any number of devices."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_tools import assert_identical, flip, flip_within, run_python, split
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from processes import run_two_processes

import leafwise as lw
from leafwise.checkpoint._sum64 import sum64

MATRIX = np.arange(144, dtype="float32").reshape(12, 12) + 0.5


def sharding(shape, *spec):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return NamedSharding(Mesh(devices, tuple("xy"[: len(shape)])), PartitionSpec(*spec))


@pytest.fixture
def folder(tmp_path):
    tree = {"w": jax.device_put(MATRIX, sharding((2, 2), "x", "y")), "n": np.arange(3), "step": 5}
    lw.save(tmp_path / "a", tree, sharded=True, metadata={"run": "a"})
    return tmp_path / "a"


@pytest.mark.parametrize(
    "to", [((3,), None, "x"), ((4,), "x"), ((2, 2), "y"), ((4,),), ((1,), "x")]
)
def test_shards_load_into_any_other_sharding(folder, to):
    like = {"w": jax.ShapeDtypeStruct((12, 12), "float32", sharding=sharding(*to))}
    like |= {"n": np.arange(3), "step": 0}
    for loaded in (lw.load(folder, like), lw.load(folder, device=sharding(*to))):
        assert loaded["w"].sharding == sharding(*to)
        assert_identical(loaded, {"w": jnp.asarray(MATRIX), "n": np.arange(3), "step": 5})


@pytest.mark.parametrize("sharded", [False, True])
def test_keys_and_narrow_types_load_into_a_sharding(tmp_path, sharded):
    tree = [jax.random.split(jax.random.key(0), 4), jnp.arange(4).astype("int4"), jnp.full(4, 1.0)]
    lw.save(tmp_path / "a", jax.device_put(tree, sharding((4,), "x")), sharded=sharded)
    loaded = lw.load(tmp_path / "a", device=sharding((2,), "x"))
    assert_identical(loaded, tree)
    assert [len(leaf.devices()) for leaf in loaded] == [2, 2, 2]


@pytest.mark.parametrize("spread", [False, True])
def test_a_flipped_byte_in_a_shard_is_named_by_path(tmp_path, spread):
    values = np.random.default_rng(0).random(6000)
    tree = {"w": jax.device_put(values, sharding((4,), "x")), "b": jnp.ones(3)}
    lw.save(tmp_path / "a", tree, sharded=True)
    flip_within(tmp_path / "a", values[4000:4010].tobytes())
    with pytest.raises(ValueError, match="the data of 'w' does not match"):
        lw.load(tmp_path / "a", device=sharding((3,), "x") if spread else None)


def test_a_flip_in_any_file_of_a_folder_is_refused_or_harmless(folder):
    expected, refused = lw.load(folder), 0
    for file in [item for item in folder.rglob("*") if item.is_file()]:
        for position in range(3, file.stat().st_size, 1 + file.stat().st_size // 3):
            flip(file, position)
            try:
                assert_identical(lw.load(folder), expected)
            except lw.LeafwiseError:
                refused += 1
            flip(file, position)
    assert refused > 3


def test_missing_shards_are_refused_but_metadata_still_reads(folder):
    shutil.rmtree(next(folder.glob("shards-*")))
    with pytest.raises(ValueError, match="damaged: Orbax cannot read its shards"):
        lw.load(folder)
    assert lw.read_metadata(folder) == {"run": "a"}


def test_an_overwrite_removes_old_shards_and_nothing_else(folder):
    (folder / "notes.txt").write_text("mine")
    lw.save(folder, {"only": np.ones(1)}, sharded=True)
    assert sorted(item.name for item in folder.iterdir()) == ["index.safetensors", "notes.txt"]
    assert lw.load(folder) == {"only": 1}


def test_a_folder_can_be_moved_and_does_not_say_where_it_was(folder, tmp_path):
    moved = folder.rename(tmp_path / "moved")
    assert lw.load(moved)["w"].tolist() == MATRIX.tolist()
    contents = b"".join(item.read_bytes() for item in moved.rglob("*") if item.is_file())
    assert bytes(tmp_path) not in contents


def test_a_partial_load_reads_only_what_it_needs(tmp_path):
    lw.save(tmp_path / "a", {"a": jnp.ones(2), "b": jnp.arange(2.0)}, sharded=True)
    with pytest.warns(lw.LeafwiseWarning, match="'a'"):
        assert lw.load(tmp_path / "a", {"b": jnp.zeros(2)}, partial=True)["b"].tolist() == [0, 1]


def specified_sum(array):
    words = np.frombuffer(array.tobytes(), f"<u{min(array.itemsize, 4)}").tolist()
    total = 0
    for word in reversed(words):
        total = (total * 0x9E3779B97F4A7C15 + word) % 2**64
    return total


def test_the_stored_checksum_is_the_specified_one(folder):
    node = split(folder / "index.safetensors")[1]["tree"]["children"][".w"]
    assert int(node["sum64"], 16) == specified_sum(MATRIX)


@given(
    st.sampled_from([(5,), (4, 6), (3, 4, 5), (300, 250), (2, 70_000)]),
    st.sampled_from(["uint8", "float16", "float32", "complex128"]),
    st.integers(0, 2),
    st.integers(1, 1000),
)
def test_the_checksum_is_the_same_however_an_array_is_cut(shape, dtype, axis, cut):
    array = (np.random.default_rng(0).random(shape) * 255).astype(dtype)
    axis %= len(shape)
    cut = 1 + cut % (shape[axis] - 1)
    low, high = np.split(array, [cut], axis)
    corner = [cut * (i == axis) for i in range(len(shape))]
    total = sum64(low, [0] * len(shape), shape) + sum64(high, corner, shape)
    assert total % 2**64 == specified_sum(array)


TWO = """
import sys, jax, jax.numpy as jnp, numpy as np, leafwise as lw
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

folder, mesh = sys.argv[1], Mesh(np.array(jax.devices()), "x")
def spread(array, *spec):
    sharding = NamedSharding(mesh, P(*spec))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

def refusal(*args, **options):
    try:
        lw.save(*args, **options)
    except lw.LeafwiseError as error:
        return str(error)

w = np.arange(144, dtype="float32").reshape(12, 12) + 0.5
for shift in (1, 0):
    tree = {"w": spread(w + shift, "x"), "all": spread(w[0]), "local": jnp.ones(2, "f4"), "step": 5}
    lw.save(folder + "/a", tree, sharded=True, metadata={"by": jax.process_index()})

loaded = lw.load(folder + "/a", {**tree, "w": spread(0 * w, None, "x")})
assert len(loaded["w"].addressable_shards) == 2
assert all((s.data == w[s.index]).all() for s in loaded["w"].addressable_shards)
assert (lw.load(folder + "/a")["w"] == w).all()

assert "'w' is spread" in refusal(folder + "/file", tree)
uneven = {**tree, "step": jax.process_index()}
assert "'step' differs" in refusal(folder + "/a", uneven, sharded=True)
steps = np.full(2, jax.process_index(), "int32")
uneven["step"] = jax.make_array_from_process_local_data(NamedSharding(mesh, P("x")), steps)
lw.save(folder + "/steps", uneven, sharded=True)
assert lw.load(folder + "/steps")["step"].tolist() == [0, 0, 1, 1]
lw.save(folder + "/run[1]/a", tree, sharded=True)
assert (lw.load(folder + "/run[1]/a")["w"] == w).all()
assert "cannot store" in refusal(folder + "/a", [object()] * jax.process_index(), sharded=True)
assert "not a sharded checkpoint" in refusal(folder, tree, sharded=True)
print("done")
"""

ONE = """
import sys, jax, leafwise as lw
for path in sys.argv[1:]:
    tree, metadata = lw.load(path), lw.read_metadata(path)
    print(jax.device_count(), tree["w"].sum(), tree["w"][11, 0], tree["step"], metadata)
"""


@pytest.mark.slow
def test_two_processes_save_what_one_device_loads(tmp_path):
    assert run_two_processes(TWO, tmp_path) == ("done\n", "done\n")
    [shards] = tmp_path.glob("a/shards-*")
    assert {"ocdbt.process_0", "ocdbt.process_1"} <= {item.name for item in shards.iterdir()}
    lw.save(tmp_path / "file", lw.load(tmp_path / "a", device=sharding((4,))))
    assert run_python(ONE, tmp_path / "a", tmp_path / "file").splitlines() == [
        "1 10368.0 132.5 5 {'by': 0}",
        "1 10368.0 132.5 5 {}",
    ]
