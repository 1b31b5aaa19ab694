import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw


def alias_of(array):
    alias = jax.device_put(array, array.device)
    assert alias is not array
    assert alias.unsafe_buffer_pointer() == array.unsafe_buffer_pointer()
    return alias


def on_every_device(array, *spec):
    return jax.device_put(array, jax.NamedSharding(jax.make_mesh((4,), ("i",)), jax.P(*spec)))


def test_each_distinct_buffer_is_freed_once():
    a, key = jnp.arange(3.0), jax.random.key(0)
    tree = [a, a, alias_of(a), key, jnp.zeros(0), np.ones(2), 1.0]
    assert lw.release(tree) == 3
    assert all(leaf.is_deleted() for leaf in tree[:5])
    assert tree[5].tolist() == [1, 1]


def test_releasing_twice_is_harmless():
    tree = [jnp.arange(3.0)]
    assert (lw.release(tree), lw.release(tree)) == (1, 0)


def test_keep_protects_a_buffer_shared_through_another_array():
    source = jnp.arange(3.0)
    result = {"borrowed": alias_of(source), "own": source + 1}
    assert lw.release(result, keep={"input": source}) == 1
    assert source.tolist() == [0, 1, 2]
    assert result["own"].is_deleted()


def test_a_sharded_array_has_a_buffer_on_each_device():
    assert lw.release(on_every_device(np.arange(8.0), "i")) == 4


def test_keep_protects_the_source_of_a_replicated_array():
    source = jnp.arange(3.0)
    lw.release(on_every_device(source), keep=source)
    assert (source + 1).tolist() == [1, 2, 3]


@pytest.mark.parametrize("device", [0, 2])
def test_releasing_an_array_that_has_lost_a_shared_shard_is_harmless(device):
    source = jax.device_put(np.arange(3.0), jax.devices()[device]) + 1
    replicated = on_every_device(source)
    lw.release(source)
    lw.release(replicated)
    assert replicated.is_deleted()


def test_owned_releases_on_exit_even_after_an_error():
    tree, keep = [jnp.arange(2.0), jnp.arange(3.0)], []

    def work():
        with lw.owned(tree, keep) as held:
            keep.append(held[1])
            raise KeyError(held[0].tolist())

    with pytest.raises(KeyError, match=r"\[0.0, 1.0\]"):
        work()
    assert [leaf.is_deleted() for leaf in tree] == [True, False]


def test_tracers_are_refused_before_anything_is_freed():
    concrete = jnp.arange(2.0)
    with pytest.raises(lw.LeafwiseError, match="'b' is being traced"):
        jax.jit(lambda x: lw.release({"a": concrete, "b": x}))(1.0)
    assert not concrete.is_deleted()
