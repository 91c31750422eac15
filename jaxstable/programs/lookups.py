"""Keeps a program that only looks up a few rows of a large table on one thread of the CPU.

XLA counts the whole table as the work of a gather, and so shares the few rows out among threads. Waking those takes
longer than the rest of the call.
"""

import os

import jax

from jaxstable.compat import equations, primitives
from jaxstable.compat.classes import Atom, ClosedJaxpr
from jaxstable.programs import jaxprs

_OPTION = "xla_disable_hlo_passes"
ONE_THREAD = {_OPTION: "cpu-parallel-task-assigner"}
_SMALL = 4096  # elements, on which no operation is worth a second thread
_LARGE = 65536  # and below this many, XLA does not start one


def wants_one_thread(closed: ClosedJaxpr) -> bool:
    """Whether it gathers from a large array, and all else that it reads or makes is small."""
    has_lookup = False
    for eqn in jaxprs.nested_equations(closed.eqns):
        if jaxprs.has_subjaxprs(eqn) and equations.can_enter(eqn):
            continue  # it only passes its operands on
        touched = [*eqn.invars, *eqn.outvars]
        if equations.name_of(eqn) == primitives.GATHER:
            has_lookup |= _size(touched.pop(0)) >= _LARGE
        if any(_size(atom) > _SMALL for atom in touched):
            return False
    # Our option would take the place of the user's own list of passes.
    return has_lookup and jax.default_backend() == "cpu" and _OPTION not in os.environ.get("XLA_FLAGS", "")


def _size(atom: Atom) -> int:
    """An unknown size, such as a symbolic one, counts as large."""
    size = getattr(atom.aval, "size", None)
    return size if type(size) is int else _LARGE
