"""Pytrees into compiled calls. Private; import from `leafwise`."""

from leafwise.plans._audit import Finding, audit
from leafwise.plans._compile import CompiledFunction, Plan, compile_tree

__all__ = ["CompiledFunction", "Finding", "Plan", "audit", "compile_tree"]
