"""What a traced function returned and wrote, as outputs of the program and templates for the rest."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax.tree_util import PyTreeDef

from jaxstable.capture import rules
from jaxstable.capture.journal import Change
from jaxstable.capture.snapshot import Node
from jaxstable.capture.templates import Const, Given, Leaf, Part, Template
from jaxstable.tracing.effects import Effects
from jaxstable.tracing.request import Request
from jaxstable.tracing.splitter import Splitter
from jaxstable.tracing.transform import Policy, Shardings, Staged

_NOTHING = Const(None)


class Results(NamedTuple):
    """How the outputs of a program become the result of a call.

    The outputs are plain pytrees, which are the leaves of each template. The program returns a tuple of them, or if
    `is_single` the only one. With a `policy`, the first is the selector. If `is_plain`, it is the result itself.
    """

    is_plain: bool
    is_single: bool
    templates: Sequence[Template]  # one for each ending that the policy can choose
    policy: Policy | None
    given: Sequence[Node]  # the caller's objects that the templates refer to
    updated: Sequence[Node]  # those of them that the function changes
    stored: Sequence[Leaf | Given]  # what it stores in those that are not stateful
    stores_differentiable: bool  # whether any of that could carry a gradient
    first_fillings: Sequence[int]  # the flat outputs that fill an empty place which the function also reads
    totals: Mapping[int, Node | None]  # `Effects.totals`, by position among the flat outputs
    constants: Sequence[str]  # the `repr` of each constant in the templates, for JAXSTABLE_VERIFY
    out_tree: PyTreeDef
    out_shardings: Sequence[Shardings]  # one for each flat output


class Describer:
    """Collects the results of a trace while the objects are as the function left them, and then its writes."""

    def __init__(self, request: Request, copies: Mapping[Node, object], tracers: Mapping[Node, jax.Array]) -> None:
        self._request = request
        self._splitter = Splitter(request, copies, tracers)
        self._policy: Policy | None = None
        self._results: list[Part] = []

    def add_selector(self, staged: Staged) -> None:
        self._policy = staged.policy
        if staged.policy is not None:
            self._splitter.output(staged.selector, self._splitter.default_sharding)

    def add_result(self, result: object) -> None:
        sharding = self._request.transform.out_shardings
        self._results.append(_NOTHING if result is None else self._splitter.result(result, sharding))

    def finish(self, updates: Sequence[Sequence[Change]], effects: Effects) -> tuple[list[jax.Array], Results]:
        """The flat outputs of the program, and what becomes of them. `updates` has the changes of each ending."""
        splitter = self._splitter
        splitter.knows_all_objects &= effects.read_back is None
        updates = [[change for change in changes if not _only_reorders_attributes(change)] for changes in updates]
        templates = [
            Template(result, [*map(splitter.update, changes), *splitter.replaced_values(changes)])
            for result, changes in zip(self._results, updates)
        ]
        is_plain = self._policy is None and not templates[0].writes and templates[0].result in (Leaf(0), _NOTHING)
        if is_plain and not splitter.outputs:
            splitter.output(None, None)
        is_single = len(splitter.outputs) == 1
        outputs, out_tree = jax.tree.flatten(splitter.outputs[0] if is_single else tuple(splitter.outputs))
        return outputs, Results(
            is_plain=is_plain,
            is_single=is_single,
            templates=templates,
            policy=self._policy,
            given=list(splitter.given),
            updated=list(dict.fromkeys(change.record.node for changes in updates for change in changes)),
            stored=splitter.stored,
            stores_differentiable=splitter.stores_differentiable,
            first_fillings=[position for position, each in enumerate(outputs) if id(each) in effects.first_fillings],
            totals={n: effects.totals[id(each)] for n, each in enumerate(outputs) if id(each) in effects.totals},
            constants=splitter.constants,
            out_tree=out_tree,
            out_shardings=splitter.out_shardings,
        )


def _only_reorders_attributes(change: Change) -> bool:
    """As a library may do when it takes its object apart. That is not worth repeating on every call."""
    if not rules.is_stateful(change.record.target) or change.before.keys() != change.after.keys():
        return False
    return all(change.before[step] is change.after[step] for step in change.steps)
