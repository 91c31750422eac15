"""The executables of one program. Each is stored under the program's own digest, so any entry can lead to it."""

import uuid
from collections.abc import Callable, Hashable, Sequence

import jax
from jax.stages import Compiled
from jax.tree_util import PyTreeDef

from jaxstable.cache.attribution import ProgramObserver
from jaxstable.cache.disk import machine, prefetch, records
from jaxstable.cache.disk.encoding import Encoder
from jaxstable.cache.disk.folder import digest
from jaxstable.cache.disk.records import NotStorable, Records
from jaxstable.compat import executables
from jaxstable.programs.program import Program, Signature


def digest_of(program: Program) -> str:
    """Equal for programs that compute the same from the same operands. If that cannot be told, it equals no other."""
    if isinstance(program.shelf, DiskShelf):
        return program.shelf.program_digest
    encoder = Encoder()
    literals = [value if hole is None else hole for hole, value in zip(program.holes, program.literal_values)]
    text = encoder.text((program.key, literals))
    return digest(text if encoder.problem is None and not program.callbacks else uuid.uuid4().hex)


class DiskShelf:
    """Stores and loads one program's executables. It `is_open` once an entry for that has been stored or loaded."""

    def __init__(
        self, on_disk: Records, program_digest: str, name: str, signature: Signature, observer: ProgramObserver
    ) -> None:
        self.is_open = False
        self.records = on_disk
        self.program_digest = program_digest
        self._options = name, signature.in_shardings, signature.out_shardings, signature.donated, signature.options
        self._observer = observer
        self._ready: dict[str, Compiled] = {}  # by key. JAX asks again for each new kind of operand

    def fetch(
        self, part: Hashable, operands: Sequence[object], out_tree: PyTreeDef, compile_now: Callable[[], Compiled]
    ) -> Compiled | None:
        key = self._key(part, operands) if self.is_open and records.current() is self.records else None
        if key is None:
            return None
        if key in self._ready:
            return self._ready[key]
        with records.forgiving():  # what cannot be loaded is made again
            if (loaded := prefetch.settle(self._observer.function, key, self.records) or self._load(key)) is not None:
                self._ready[key] = loaded(out_tree)
                self._observer.note_load()
                return self._ready[key]
        self._store(key, compile_now)
        return None

    def _load(self, key: str) -> executables.Loaded | None:
        saved = self.records.read(key, "executable")
        return None if saved is None else executables.load(saved)

    def _key(self, part: Hashable, operands: Sequence[object]) -> str | None:
        encoder = Encoder()
        try:
            placed = [(jax.typeof(operand), executables.placement_of(operand)) for operand in operands]
        except (TypeError, OverflowError):  # JAX has the words for that
            return None
        text = encoder.text((self.program_digest, self._options, part, placed, machine.describe(), machine.context()))
        return digest(text) if encoder.problem is None else None

    def _store(self, key: str, compile_now: Callable[[], Compiled]) -> None:
        try:
            compiled = executables.compile_to_save(compile_now)
        except Exception:  # the call itself will raise it
            return
        try:
            if compiled is None:
                raise NotStorable("its executable may have come from JAX's own cache")
            if executables.holds_python_objects(compiled):
                raise NotStorable("its executable calls back into Python")
            self.records.write(key, "executable", executables.save(compiled))
        except Exception as error:
            self._observer.note_not_stored(records.why_not(error))
