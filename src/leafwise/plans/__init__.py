"""Pytrees into compiled calls. Private; import from `leafwise`."""

from leafwise.plans._audit import Finding, audit
from leafwise.plans._caches import LazyCache, classes_in, lazy_caches, uncompiled
from leafwise.plans._compile import CompiledFunction, compile_tree, stage
from leafwise.plans._plan import Plan

__all__ = [
    "CompiledFunction",
    "Finding",
    "LazyCache",
    "Plan",
    "audit",
    "classes_in",
    "compile_tree",
    "lazy_caches",
    "stage",
    "uncompiled",
]
