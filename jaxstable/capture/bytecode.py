"""How a code object uses its parameters, free variables and globals.

The stack is simulated one straight run of instructions at a time. A jump, or an instruction that is not
modelled here, counts as an unrestricted use of everything on the stack, so a new Python version can cost
precision but not safety.
"""

import dis
import inspect
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import NamedTuple, cast

from jaxstable.capture.sources import ALL_ITEMS, ATTR, ITEM, Step
from jaxstable.capture.usage import EACH, RETURNED, SUPER, WHOLE, DottedName, Usage, Use

_MUTATORS = frozenset({
    "append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear", "update", "setdefault",
    "add", "discard", "sort", "reverse", "fill", "setattr", "delattr", "__setattr__", "__setitem__", "put", "rotate",
    "move_to_end", "subtract", "heappush", "heappop", "shuffle", "copyto", "putmask", "fill_diagonal",
})  # fmt: skip
_VARS = DottedName(True, ("vars",))
_SUPER = DottedName(True, ("super",))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from nested_code(inner)


def _names_in(code: CodeType) -> Iterator[str]:
    """Every name and string in the code, and in the code inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)
        elif type(constant) is str:
            yield constant
        elif type(constant) in (tuple, frozenset):
            yield from (item for item in constant if type(item) is str)


class Summary:
    """The usage of each name of a function, with that of the functions defined inside it."""

    def __init__(self, code: CodeType) -> None:
        self.globals: dict[str, Usage] = {}
        self.variables = {name: Usage(name=DottedName(False, (name,))) for name in code.co_freevars}
        self.imports: dict[str, Usage] = {}  # by the name of the module, with a dot for each level of a relative one
        self.names = frozenset(_names_in(code))
        self.tests_identity = False  # of two objects, with `is` or `id`
        self.compares_parts = False  # the same, where both are attributes or items, as in `a.weight is b.weight`
        self.tests_types = False  # with `is True`, `is False` or a `match`
        self.formats_text = False  # with an f-string, `%` or `str.format`
        self.catches_errors = False
        self.reads_frame = False
        self.may_write = False
        self.positional = code.co_varnames[: code.co_argcount]
        self.keywords = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
        # The name of its `*args`, and the callees and positions at which it passes those on.
        has_rest = code.co_flags & inspect.CO_VARARGS
        self.rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount] if has_rest else None
        self.spreads: list[tuple[DottedName, int]] = []
        self._in_rest: dict[int, Usage] = {}
        _Simulation(code, self, self.variables).run()

    def parameter(self, key: int | str) -> Usage:
        """The usage of the argument at this position or keyword."""
        if isinstance(key, int):
            return self.variables[self.positional[key]] if key < len(self.positional) else self._in_args(key)
        return self.variables[key] if key in self.keywords else WHOLE

    def _in_args(self, position: int) -> Usage:
        """A decorator's wrapper does nothing with `*args` but pass them on."""
        if self.rest is None or self.variables[self.rest].is_read:
            return WHOLE
        if position not in self._in_rest:
            usage = self._in_rest[position] = Usage()
            usage.passed_to += [(name, start + position - len(self.positional)) for name, start in self.spreads]
        return self._in_rest[position]

    def global_usage(self, name: str) -> Usage:
        if name not in self.globals:
            self.globals[name] = Usage(name=DottedName(True, (name,)))
        return self.globals[name]


_summaries: weakref.WeakKeyDictionary[CodeType, Summary] = weakref.WeakKeyDictionary()


def summarize(code: CodeType) -> Summary:
    summary = _summaries.get(code)
    if summary is None:
        summary = _summaries[code] = Summary(code)
    return summary


class _Constant(NamedTuple):
    """A value that is written in the code."""

    value: object


class _Increment(NamedTuple):
    """`of + 1`, which reads nothing if it is only stored back."""

    of: Usage
    in_place: bool


class _Arguments(NamedTuple):
    """A list that may turn out to be the arguments of a call with `*`: some items, and then those of `rest`."""

    items: tuple["_StackEntry", ...]
    rest: Usage | None = None


class _Null:
    """What Python pushes beside a function that is about to be called."""


# What the simulation knows of one entry of the stack. None stands for a value that it does not follow.
_StackEntry = Usage | _Constant | _Increment | _Arguments | _Null | None
_NULL = _Null()
_IGNORED = frozenset({"NOP", "RESUME", "PRECALL", "CACHE", "EXTENDED_ARG", "MAKE_CELL", "COPY_FREE_VARS", "NOT_TAKEN"})
_ARITHMETIC = frozenset({"+", "-", "*", "/", "//", "**", "@", "&", "|", "^"})
# How many values these consume. Each pushes one, and leaves the rest of the stack alone.
_CONSUMES = {"UNARY_NEGATIVE": 1, "UNARY_INVERT": 1, "UNARY_NOT": 1, "TO_BOOL": 1, "BINARY_SLICE": 3}
_LOAD_PAIRS = ("LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW")


class _Simulation:
    """Runs through one code object, and records in `summary` what it does with each variable."""

    def __init__(self, code: CodeType, summary: Summary, variables: dict[str, Usage]) -> None:
        self.code, self.summary, self.variables = code, summary, variables
        self.cells = {*code.co_cellvars, *code.co_freevars}
        self.stack: list[_StackEntry] = []
        self.keyword_names: tuple[str, ...] = ()
        self.unfollowed_supers = 0
        for name in (*code.co_varnames, *code.co_cellvars):
            variables.setdefault(name, Usage())

    def run(self) -> None:
        code = self.code
        instructions = list(dis.get_instructions(code))
        for position, instruction in enumerate(instructions):
            if instruction.is_jump_target:
                self.escape_all()
            if instruction.opname == "GET_ITER":
                self.start_loop(instructions[position + 1 : position + 5])
            else:
                self.step(instruction.opname, instruction)
        self.escape_all()
        if self.unfollowed_supers and code.co_argcount:
            self.variables[code.co_varnames[0]].uses.add(Use.WHOLE)
        self.summary.may_write |= not _MUTATORS.isdisjoint(code.co_names)
        self.summary.catches_errors |= dis.opmap["PUSH_EXC_INFO"] in code.co_code[::2]
        self.summary.tests_identity |= "id" in code.co_names
        self.summary.formats_text |= not {"format", "format_map"}.isdisjoint(code.co_names)
        for inner in filter(inspect.iscode, code.co_consts):
            shared = {name: self.variables.setdefault(name, Usage()) for name in inner.co_freevars}
            _Simulation(inner, self.summary, shared).run()

    def pop(self) -> _StackEntry:
        return self.stack.pop() if self.stack else None

    def use(self, value: _StackEntry, use: Use = Use.WHOLE) -> None:
        if isinstance(value, _Increment):
            value.of.uses.add(Use.WHOLE if value.in_place else Use.OPERAND)
        elif isinstance(value, Usage):
            value.uses.add(use)
        elif isinstance(value, _Arguments):
            for item in (*value.items, value.rest):
                self.use(item)

    def consume(self, count: int) -> None:
        for _ in range(count):
            self.use(self.pop())
        self.stack.append(None)

    def escape_all(self) -> None:
        while self.stack:
            self.use(self.stack.pop())

    def part(self, owner: _StackEntry, step: Step) -> Usage | None:
        if isinstance(owner, Usage):
            return owner.part(step)
        self.use(owner)
        return None

    def item(self) -> Usage | None:
        key, owner = self.pop(), self.pop()
        self.use(key)
        if isinstance(key, _Constant) and type(key.value) in (int, str):
            return self.part(owner, Step(ITEM, key.value))
        return self.part(owner, ALL_ITEMS)

    def store(self, target: Usage | None) -> None:
        value = self.pop()
        self.summary.may_write = True
        is_count = isinstance(value, _Increment) and value.of is target
        if target is not None:
            target.uses.update((Use.WRITTEN, Use.COUNTED if is_count else Use.ASSIGNED))
        if not is_count:
            self.use(value)

    def assign_local(self, name: str) -> None:
        value = self.pop()
        if isinstance(value, Usage) and name != self.summary.rest:
            value.aliases.append(self.variables[name])
        else:
            self.use(value)

    def load_fast(self, name: str) -> None:
        # From Python 3.13 this also loads a cell itself, for a closure whose own code is simulated.
        self.stack.append(None if name in self.cells else self.variables[name])

    def store_fast(self, name: str) -> None:
        if name in self.cells:
            self.use(self.pop())
        else:
            self.assign_local(name)

    def load_global(self, name: str, will_be_called: bool) -> None:
        usage = self.summary.global_usage(name)
        self.unfollowed_supers += name == "super"
        if not will_be_called:
            self.stack.append(usage)
        elif sys.version_info >= (3, 13):
            self.stack += [usage, _NULL]
        else:  # the NULL lies below, and attributes may still be read before the call
            self.stack += [_NULL, usage]

    def compare_identity(self) -> None:
        constants = [side.value for side in self.stack[-2:] if isinstance(side, _Constant)]
        self.summary.tests_identity |= not constants
        parts = [side for side in self.stack[-2:] if isinstance(side, Usage) and side.is_part and side.name is None]
        self.summary.compares_parts |= len(parts) == 2
        self.summary.tests_types |= any(constant is not None for constant in constants)
        use = Use.TESTED if constants == [None] else Use.WHOLE
        self.use(self.pop(), use)
        self.use(self.pop(), use)
        self.stack.append(None)

    def import_module(self, name: str) -> None:
        names, level = self.pop(), self.pop()
        name = "." * getattr(level, "value", 0) + name
        imports = self.summary.imports
        imports.setdefault(name, Usage(Use.TESTED))
        is_from_import = not (isinstance(names, _Constant) and names.value is None)
        self.stack.append(imports.setdefault(name if is_from_import else name.partition(".")[0], Usage(Use.TESTED)))

    def step(self, op: str, instruction: dis.Instruction) -> None:
        stack, value, arg = self.stack, instruction.argval, instruction.arg or 0
        if op in _IGNORED:
            pass
        elif op in _LOAD_PAIRS:
            self.load_fast(value[0])
            self.load_fast(value[1])
        elif op.startswith("LOAD_FAST") or op == "LOAD_CLOSURE":
            self.load_fast(value)
        elif op == "STORE_FAST":
            self.store_fast(value)
        elif op == "STORE_FAST_LOAD_FAST":
            self.store_fast(value[0])
            self.load_fast(value[1])
        elif op == "STORE_FAST_STORE_FAST":
            self.store_fast(value[0])
            self.store_fast(value[1])
        elif op == "LOAD_DEREF":
            stack.append(self.variables[value])
        elif op == "STORE_DEREF" and value in self.code.co_cellvars:
            self.assign_local(value)
        elif op == "STORE_DEREF":
            self.store(self.variables[value])
        elif op == "LOAD_GLOBAL":
            self.load_global(value, will_be_called=bool(arg & 1))
        elif op == "STORE_GLOBAL":
            self.store(self.summary.global_usage(value))
        elif op in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(_Constant(value))
        elif op in ("LOAD_ATTR", "LOAD_METHOD"):
            stack.append(self.part(self.pop(), Step(ATTR, value)))
            if op == "LOAD_METHOD" or (sys.version_info >= (3, 12) and arg & 1):
                stack.append(_NULL)
        elif op == "STORE_ATTR":
            self.store(self.part(self.pop(), Step(ATTR, value)))
        elif op == "BINARY_SUBSCR" or (op == "BINARY_OP" and instruction.argrepr == "[]"):
            stack.append(self.item())
        elif op == "STORE_SUBSCR":
            self.store(self.item())
        elif op == "BINARY_OP":
            self.binary(instruction.argrepr)
        elif op == "COMPARE_OP":
            use = Use.OPERAND if value in ("<", "<=", ">", ">=") else Use.WHOLE
            self.use(self.pop(), use)
            self.use(self.pop(), use)
            stack.append(None)
        elif op == "IS_OP":
            self.compare_identity()
        elif op == "POP_TOP":
            self.use(self.pop(), Use.TESTED)
        elif op.startswith("POP_JUMP") and op.endswith("_NONE"):
            self.use(self.pop(), Use.TESTED)
            self.escape_all()
        elif op == "IMPORT_NAME":
            self.import_module(value)
        elif op == "IMPORT_FROM" and stack:
            stack.append(self.part(stack[-1], Step(ATTR, value)))
        elif op == "PUSH_NULL":
            stack.append(_NULL)
        elif op == "KW_NAMES":
            self.keyword_names = self.code.co_consts[arg]
        elif op == "CALL":
            self.call(arg)
        elif op == "CALL_KW" and stack and isinstance(names := stack[-1], _Constant):
            stack.pop()
            self.keyword_names = cast(tuple, names.value)
            self.call(arg)
        elif op == "COPY" and arg <= len(stack):
            stack.append(stack[-arg])
        elif op == "SWAP" and arg <= len(stack):
            stack[-1], stack[-arg] = stack[-arg], stack[-1]
        elif op == "LOAD_SUPER_ATTR" and not arg & 2:  # with no arguments
            self.pop(), self.pop()
            self.use(self.pop(), Use.CALLED)
            stack.append(self.part(self.own_super(), Step(ATTR, value)))
            if arg & 1:
                stack.append(_NULL)
        elif op == "BUILD_LIST":
            stack.append(_Arguments(tuple([self.pop() for _ in range(arg)][::-1])))
        elif op == "LIST_EXTEND" and arg == 1:
            self.extend_list()
        elif op == "LIST_TO_TUPLE" or instruction.argrepr == "INTRINSIC_LIST_TO_TUPLE":
            pass
        elif op == "DICT_MERGE" and arg == 1:
            self.consume(2)
        elif op == "CALL_FUNCTION_EX":
            self.call_with_star(has_keywords=bool(arg & 1) or sys.version_info >= (3, 14))
        elif op in ("BUILD_TUPLE", "BUILD_SLICE") or (op == "BUILD_MAP" and not arg):
            self.consume(arg)
        elif op in _CONSUMES:
            self.consume(_CONSUMES[op])
        else:
            self.unmodelled(instruction)

    def binary(self, symbol: str) -> None:
        right, left = self.pop(), self.pop()
        self.summary.formats_text |= symbol in ("%", "%=")
        counts = symbol in ("+", "+=") and isinstance(right, _Constant) and type(right.value) is int
        if counts and isinstance(left, Usage):
            left.in_place |= symbol == "+="
            self.stack.append(_Increment(left, symbol == "+="))
            return
        self.use(left, Use.OPERAND if symbol in _ARITHMETIC else Use.WHOLE)
        self.use(right, Use.OPERAND if symbol.rstrip("=") in _ARITHMETIC else Use.WHOLE)
        if symbol.endswith("=") and isinstance(left, Usage):
            left.in_place = True
        self.stack.append(None)

    def call(self, count: int) -> None:
        keywords, self.keyword_names = self.keyword_names, ()
        args = [self.pop() for _ in range(count)][::-1]
        callee = self.pop_callee()
        name = callee and callee.name
        if name == _SUPER and not count:
            self.stack.append(self.own_super())
            return
        self.summary.reads_frame |= name == _VARS and not count
        self.summary.may_write |= "out" in keywords
        keys: list[int | str] = [*range(count - len(keywords)), *keywords]
        self.pass_on(callee, zip(keys, args))

    def pop_callee(self) -> Usage | None:
        first, second = self.pop(), self.pop()
        callee = None
        if first is _NULL or second is _NULL:
            callee = second if first is _NULL else first
        else:
            self.use(first)
            self.use(second)
        self.use(callee, Use.CALLED)
        return callee if isinstance(callee, Usage) else None

    def pass_on(self, callee: Usage | None, arguments: Iterable[tuple[int | str, _StackEntry]]) -> None:
        for key, value in arguments:
            if callee and callee.name and isinstance(value, Usage):
                value.passed_to.append((callee.name, key))
            else:
                self.use(value)
        self.stack.append(callee and callee.parts.get(RETURNED))

    def start_loop(self, following: list[dis.Instruction]) -> None:
        """Follow the items into the variable of a `for` statement, which is assigned after a jump target."""
        iterable = self.pop()
        loop, store, *_ = [each for each in following if each.opname not in _IGNORED] + [None, None]
        name = None
        if loop and store and loop.opname == "FOR_ITER" and store.opname in ("STORE_FAST", "STORE_FAST_LOAD_FAST"):
            name = store.argval if store.opname == "STORE_FAST" else store.argval[0]
        if isinstance(iterable, Usage) and name is not None and name not in self.cells and name != self.summary.rest:
            iterable.part(EACH).aliases.append(self.variables[name])
        else:
            self.use(iterable)
        self.stack.append(None)

    def extend_list(self) -> None:
        rest, start = self.pop(), self.pop()
        if isinstance(start, _Arguments) and start.rest is None and isinstance(rest, Usage):
            self.stack.append(start._replace(rest=rest))
        else:
            self.stack += [start, rest]
            self.consume(2)

    def call_with_star(self, has_keywords: bool) -> None:
        if has_keywords:
            self.use(self.pop())
        given = self.pop()
        items, rest = given if isinstance(given, _Arguments) else ((), given)
        callee, summary = self.pop_callee(), self.summary
        if callee and callee.name and summary.rest is not None and rest is summary.variables.get(summary.rest):
            summary.spreads.append((callee.name, len(items)))
        else:
            self.use(rest)
        self.pass_on(callee, enumerate(items))

    def own_super(self) -> Usage | None:
        if not self.code.co_argcount or "__class__" not in self.code.co_freevars:
            return None
        self.unfollowed_supers -= 1
        return self.variables[self.code.co_varnames[0]].part(SUPER)

    def unmodelled(self, instruction: dis.Instruction) -> None:
        op, name = instruction.opname, instruction.argval
        self.escape_all()
        self.summary.may_write |= op.startswith(("STORE", "DELETE")) and not op.endswith(("FAST", "NAME"))
        self.summary.tests_types |= op.startswith("MATCH_")
        self.summary.formats_text |= op.startswith(("FORMAT_", "BUILD_INTERPOLATION"))
        if op in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            self.summary.global_usage(name).uses.add(Use.WHOLE)
        elif op == "DELETE_GLOBAL":
            self.summary.global_usage(name).uses.update((Use.WHOLE, Use.WRITTEN))
        elif instruction.opcode in dis.hasfree or instruction.opcode in dis.haslocal:
            for each in name if isinstance(name, tuple) else (name,):
                self.variables[each].uses.update((Use.WHOLE, Use.WRITTEN))
