"""Two traces have one key exactly when one compiled program serves both."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from leafwise.programs import program_key, settings_key


def key(function, **options):
    return program_key(jax.make_jaxpr(lambda x: function(x))(jnp.ones(3)), **options)


def forward_rule(slope, primal=jnp.sin):
    f = jax.custom_jvp(lambda x: primal(x))
    f.defjvp(lambda p, t: (f(*p), slope(*p) * t[0]))
    return f


def reverse_rule(slope):
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (slope(x) * g,))
    return f


def symbolic_rule(slope):
    f = jax.custom_jvp(lambda x: jnp.sin(x))
    f.defjvp(lambda p, t: (jnp.sin(*p), slope(*p) * t[0]), symbolic_zeros=True)
    return f


RULES = [forward_rule, reverse_rule, symbolic_rule]
PLACES = {
    "bare": lambda f: f,
    "jit": lambda f: jax.jit(lambda x: f(x)),
    "scan": lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "cond": lambda f: lambda x: jax.lax.cond(x[0] > 0, lambda x: f(x), jnp.cos, x),
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None]),
    "checkpoint": lambda f: jax.checkpoint(lambda x: f(x)),
}
CHANGES = {
    "float": lambda n: lambda x: x * float(n),
    "signed zero": lambda n: lambda x: x / (0.0 if n == 2 else -0.0),
    "power": lambda n: lambda x: x**n,
    "int array": lambda n: lambda x: x * np.arange(n, n + 3),
    "index": lambda n: lambda x: x.at[np.array(n - 1)].set(0),
    "long constant": lambda n: lambda x: x * jnp.sum(np.r_[np.ones(999), n]),
    "device constant": lambda n: functools.partial(lambda c, x: x * c, jnp.array(n)),
    "random key": lambda n: functools.partial(
        lambda k, x: x * jax.random.normal(k), jax.random.key(n)
    ),
    "first rule": lambda n: forward_rule(lambda x: n * x),
    "reverse rule": lambda n: reverse_rule(lambda x: n * x),
    "symbolic rule": lambda n: symbolic_rule(lambda x: n * x),
    "array in a rule": lambda n: forward_rule(lambda x: jnp.sum(np.full(9, n)) * x),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("change", CHANGES)
def test_the_key_follows_what_is_computed_and_not_which_function_does_it(change, place):
    two, again, three = (key(PLACES[place](CHANGES[change](n))) for n in (2, 2, 3))
    assert two == again
    assert hash(two) == hash(again)
    assert two != three


@pytest.mark.parametrize("inner", RULES)
@pytest.mark.parametrize("outer", RULES)
def test_a_rule_for_the_second_derivative_counts(outer, inner):
    two, again, three = (key(outer(inner(lambda x, n=n: n * x))) for n in (2, 2, 3))
    assert two == again
    assert two != three


def test_a_rule_counts_in_a_loop_that_only_runs_forwards():
    def looped(n):
        rule = symbolic_rule(lambda x: n * x)
        return lambda x: jax.lax.while_loop(lambda x: x[0] > 0.5, rule, x)

    assert key(looped(2)) == key(looped(2)) != key(looped(3))


def test_rules_beyond_the_order_that_is_needed_do_not_count():
    two, three = (forward_rule(forward_rule(lambda x, n=n: n * x)) for n in (2, 3))
    assert key(two, order=1) == key(three, order=1)


def test_a_constant_of_a_jitted_function_is_read_again_each_time():
    table = np.ones(3)
    jitted = jax.jit(lambda x: x * table)
    before = key(jitted)
    table[1] = 2
    assert key(jitted) != before


SETTINGS = {
    "threefry": lambda: jax.threefry_partitionable(False),
    "precision": lambda: jax.default_matmul_precision("bfloat16"),
    "generator": lambda: jax.default_prng_impl("rbg"),
    "promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "device": lambda: jax.default_device(jax.devices()[1]),
    "x64": lambda: jax.enable_x64(False),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_changes_both_keys_while_it_is_in_force(setting):
    trace = jax.make_jaxpr(jnp.sin)(jnp.ones(3))
    before = settings_key(), program_key(trace)
    with SETTINGS[setting]():
        assert settings_key() != before[0]
        assert program_key(trace) != before[1]
    assert (settings_key(), program_key(trace)) == before


def test_a_setting_that_the_function_changes_for_a_block_counts():
    def noise(partitionable):
        def add(x):
            with jax.threefry_partitionable(partitionable):
                return x + jax.random.bits(jax.random.key(0), (3,))

        return add

    assert key(noise(True)) != key(noise(False))


def test_logging_changes_no_key():
    before = settings_key()
    with jax.log_compiles():
        assert settings_key() == before


@pytest.mark.slow
def test_the_settings_print_alike_in_every_process():
    script = (
        "import jax; from leafwise.programs import settings_key\n"
        "print(settings_key())\n"
        "with jax.default_device(jax.devices()[0]), jax.set_mesh(jax.make_mesh((1,), ('x',))):\n"
        "    print(settings_key())"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, text=True
        )
        for seed in "12"
    )
    assert first == second
    assert len(set(first.splitlines())) == 2
