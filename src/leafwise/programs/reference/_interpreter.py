"""Run a trace one equation at a time, in an arithmetic that can be varied."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from leafwise.programs._dependence import applied
from leafwise.programs._jaxprs import (
    CALLS,
    Equation,
    Jaxpr,
    called_body,
    constants_of,
    open_jaxpr,
    variables,
)
from leafwise.programs._primitives import HOST_CALL, primitive_name
from leafwise.programs.reference._indexing import Array
from leafwise.programs.reference._rules import Rule, numpy_rule

NOISE_ULPS = 16
"""Several times the error of any function in NumPy, in C's library or in native code."""

_BILINEAR = frozenset({"dot_general", "conv_general_dilated"})
_SUMS = _BILINEAR | frozenset({"reduce_sum", "cumsum", "scatter-add"})
_REPRODUCIBLE = frozenset(
    """abs add add_any broadcast_in_dim ceil clamp concatenate convert_element_type copy div
    dynamic_slice dynamic_update_slice floor gather iota max min mul neg optimization_barrier pad
    reduce_max reduce_min rem reshape rev round scatter select_n sign slice split sqrt square
    squeeze stack stop_gradient sub tile transpose unstack""".split()  # noqa: SIM905
)
"""IEEE 754 fixes every bit of these, so they get no noise, and `x / x == 1` is held to."""


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """By default, the arithmetic of NumPy.

    Attributes:
        flushes: Whether subnormal numbers are zero, as in XLA.
        absorbs: Whether zero times anything is zero, as the zeros of an identity are.
        noise: Stands in for other ways to round (Parker's Monte Carlo arithmetic).
    """

    flushes: bool = False
    absorbs: bool = False
    noise: np.random.Generator | None = None

    def run(self, called: Jaxpr, operands: Sequence[Any]) -> list[Any]:
        """The outputs of a trace. Each array is dropped after its last use.

        This does not use `interpret`, since native code does and is checked against this.
        """
        jaxpr, given = open_jaxpr(called), [*constants_of(called), *operands]
        values = {
            var: self._held(x, var.aval)
            for var, x in zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True)
        }

        def read(atom: Any) -> Any:
            is_literal = isinstance(atom, core.Literal)
            return self._held(atom.val, atom.aval) if is_literal else values[atom]

        live, steps = set(variables(jaxpr.outvars)), []
        for eqn in reversed(jaxpr.eqns):
            if not live.isdisjoint(eqn.outvars):
                steps.append((eqn, last_uses := set(variables(eqn.invars)) - live))
                live |= last_uses
        for eqn, last_uses in reversed(steps):
            results = self._equation(jaxpr, eqn, [read(atom) for atom in eqn.invars])
            for var in last_uses:
                del values[var]
            for var, result in zip(eqn.outvars, results, strict=True):
                values[var] = self._held(result, var.aval)
        return [read(atom) for atom in jaxpr.outvars]

    def _held(self, value: Any, aval: Any) -> Any:
        if not isinstance(aval.dtype, np.dtype):  # a random key
            return value
        x = np.asarray(value, aval.dtype)
        if self.flushes and x.dtype.kind == "f":
            return x * ~(np.abs(x) < np.finfo(x.dtype).tiny)
        return x

    def _equation(self, jaxpr: Jaxpr, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        name, params = primitive_name(eqn), eqn.params
        if name in CALLS:
            return self.run(called_body(eqn), operands)
        if name == HOST_CALL:  # not through JAX, which would add its own frames to an exception
            return [eqn.primitive.impl(*operands, **params)]
        if name == "cond":
            return self.run(params["branches"][int(operands[0])], operands[1:])
        if name == "while":
            return self._while(eqn, operands)
        if name == "scan" and params["length"]:
            return self._scan(eqn, operands)
        rule, found = numpy_rule(name, params), NotImplemented
        if rule and all(isinstance(x, np.ndarray | np.generic) for x in operands):
            found = rule(*operands)
        if found is NotImplemented:
            rule, found = None, _in_jax(jaxpr, eqn, operands)
        if isinstance(found, list) or found.dtype.kind != "f":
            return found if isinstance(found, list) else [found]
        if self.absorbs and rule and np.isnan(found).any():
            found = _absorbed(name, rule, operands, found)
        if self.noise and name not in _REPRODUCIBLE:
            scale = np.abs(found)
            if rule and name in _SUMS:
                sizes = (np.abs(x) if x.dtype.kind == "f" else x for x in operands)
                terms = max(x.size for x in operands) / max(found.size, 1)
                if name == "conv_general_dilated":
                    terms = min(x.size for x in operands)
                # The errors of a long sum add up as a random walk, but it is taken in float64.
                growth = math.sqrt(terms) if found.dtype == np.float64 else 1
                scale = np.fmax(scale, rule(*sizes) * growth)
            ulps = self.noise.uniform(-NOISE_ULPS, NOISE_ULPS, found.shape)
            found = found + _finite(scale) * np.finfo(found.dtype).eps * ulps
        return [found]

    def _while(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        first, carried = eqn.params["cond_nconsts"], len(operands) - len(eqn.outvars)
        carry = operands[carried:]
        while np.any(going := self.run(eqn.params["cond_jaxpr"], operands[:first] + carry)[0]):
            turned = self.run(eqn.params["body_jaxpr"], operands[first:carried] + carry)
            if np.ndim(going):  # under vmap, with the mapped axes first; each stops on its own
                turned = [np.where(going.T, a.T, b.T).T for a, b in zip(turned, carry, strict=True)]
            carry = turned
        return carry

    def _scan(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        body, step = eqn.params["jaxpr"], -1 if eqn.params["reverse"] else 1
        ins = list(zip(operands, body.in_avals, strict=True))
        outs = zip(eqn.outvars, body.out_avals, strict=True)
        whole = [x for x, aval in ins if x.shape == aval.shape]
        carried, turns = sum(var.aval.shape == aval.shape for var, aval in outs), []
        for turn in range(eqn.params["length"])[::step]:
            results = self.run(body, whole + [x[turn] for x, _ in ins[len(whole) :]])
            whole[len(whole) - carried :] = results[:carried]
            turns.append(results[carried:])
        return [*whole[len(whole) - carried :], *map(np.stack, zip(*turns[::step], strict=True))]


def _in_jax(jaxpr: Jaxpr, eqn: core.JaxprEqn, operands: list[Any]) -> Any:
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        found = applied(jaxpr, eqn, operands)
    is_plain = len(found) == 1 and isinstance(found[0].dtype, np.dtype)
    return np.asarray(found[0]) if is_plain else list(found)


def _finite(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0)


def _absorbed(name: str, rule: Rule, operands: list[Array], found: Array) -> Array:
    """A result without the NaNs that a zero made."""
    if name == "mul":
        return np.where((operands[0] == 0) | (operands[1] == 0), 0, found)
    if name == "div":
        return np.where(operands[0] == 0, 0, found)
    if name not in _BILINEAR:
        return found
    a, b = ([(x != 0).astype(x.dtype), (~np.isfinite(x)).astype(x.dtype)] for x in operands)
    is_spoilt = rule(a[0], b[1]) + rule(a[1], b[0]) > 0
    return np.where(is_spoilt, found, rule(*map(_finite, operands)))
