"""A call that is to be traced."""

from jaxstable.capture.calls import Call, Selection
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import ARGS, ITEM, KWARGS, Step
from jaxstable.tracing import shardings
from jaxstable.tracing.transform import Shardings, Trial


class Request:
    """What all attempts to trace one call share. None of them changes it."""

    def __init__(self, trial: Trial, call: Call, snapshot: Snapshot, definition: str, top_level: bool) -> None:
        self.trial = trial
        self.transform = transform = trial.transform
        self.call = call
        self.snapshot = snapshot
        self.definition = definition  # "name at file:line"
        self.top_level = top_level  # no transformation is running
        self.pinned = snapshot.pinned()
        # The arrays and scalars among the arguments that can be replaced by tracers.
        self.arguments = [node for node in snapshot.of_kind(Kind.INPUT, Kind.SCALAR) if node not in self.pinned]
        self.static = self._selected(transform.static)
        self.donated = {node for argument in self._selected(transform.donated) for node in shardings.below(argument)}
        self.shardings = self._shardings()

    def _selected(self, selection: Selection) -> list[Node]:
        roots = self.snapshot.roots
        return [
            roots[ARGS if type(key) is int else KWARGS].children[Step(ITEM, key)]
            for key in selection.keys_in(self.call)
        ]

    def _shardings(self) -> dict[Node, Shardings]:
        if self.transform.in_shardings is None:
            return self.transform.captured_shardings(self.snapshot)
        if self.call.kwargs:
            option = f"in_{self.transform.shardings_word}"
            raise ValueError(f"Keyword arguments cannot be combined with {option}. Pass them by position.")
        traced = [node for node in self.snapshot.roots[ARGS].branches() if node not in self.static]
        return shardings.of_inputs(self.transform, traced)
