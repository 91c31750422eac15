"""A function as lists of steps. A piece is any run of steps from one list."""

import ast
import dataclasses
import enum
from collections.abc import Collection

from jaxstable import origins
from jaxstable.flow.rewrite import liveness
from jaxstable.flow.rewrite.liveness import Liveness, Names
from jaxstable.flow.rewrite.syntax import Statements
from jaxstable.flow.session import RUNTIME

TEMPORARY = f"{RUNTIME}t"  # and a number: holds a value from one step of a statement to another
RESULT = f"{RUNTIME}result"  # where a piece that ends the function leaves its value
HOST = origins.HOST_VARIABLE  # the free variable through which the steps reach their `Host`
# These may read a variable at any later time.
_LAZY = (*liveness.SCOPES, ast.GeneratorExp)


class Role(enum.Enum):
    """What a step does."""

    LOAD = enum.auto()  # reads a variable or an attribute
    COMPUTE = enum.auto()  # one operator or call
    STORE = enum.auto()
    COMPOUND = enum.auto()  # a branch or a loop, with steps of its own
    HOST = enum.auto()  # never part of a piece, such as `yield`, `with` or `return`


@dataclasses.dataclass(eq=False)
class Step:
    """One operation, whose operands are variables and constants."""

    role: Role
    in_piece: ast.stmt
    on_host: Statements
    statement: ast.stmt  # of the user's, to which it belongs
    temporary: str | None = None  # which it assigns, and which one later step reads
    ends_statement: bool = False

    @property
    def exit_test(self) -> str | None:
        """For an `if` that only leads out, as `if error < 1e-6: break` does, the temporary that it tests.

        A piece can reach past such a step. It skips the later steps if the test holds, and Python then takes the exit.
        """
        node = self.in_piece
        if not isinstance(node, ast.If) or self.role is not Role.COMPOUND or node.orelse:
            return None
        test = node.test.operand if isinstance(node.test, ast.UnaryOp) else node.test
        leaves = isinstance(node.body[-1], ast.Break | ast.Continue | ast.Return)
        return test.id if leaves and isinstance(test, ast.Name) and test.id.startswith(TEMPORARY) else None


@dataclasses.dataclass(eq=False)
class Sequence:
    """Steps that follow one another."""

    unit: "Unit"
    is_protected: bool  # by a `try` or `with`, so that the variables can be seen after an exception
    steps: list[Step] = dataclasses.field(default_factory=list)
    ends_function: bool = False

    def live_after(self, position: int) -> Names:
        """The user's variables that may be read after this step."""
        statement = self.steps[position].statement
        live = self.unit.liveness.after[statement]
        if self.steps[position].ends_statement:
            return live.next
        rest = [step for step in self.steps[position + 1 :] if step.statement is statement]
        is_all_here = bool(rest) and rest[-1].ends_statement  # unlike a loop's test, or one arm of an expression
        read = liveness.read(*(step.in_piece for step in rest)) if is_all_here else liveness.read(statement)
        return read.union(*live)


class Hole(ast.stmt):
    """Stands, in the host's form of a step, for the code of a sequence."""

    _fields = ()
    sequence: Sequence


class Unit:
    """One scope: the function, or a comprehension in it."""

    def __init__(self, body: Statements, parameters: Collection[str], outer_variables: Names) -> None:
        inside = list(liveness.walk_scope(body))
        self.globals = frozenset(name for each in inside if isinstance(each, ast.Global) for name in each.names)
        self.nonlocals = frozenset(name for each in inside if isinstance(each, ast.Nonlocal) for name in each.names)
        self.locals = (liveness.assigned(body) | set(parameters)) - self.globals - self.nonlocals
        self.variables = self.locals | outer_variables
        self.liveness = Liveness(body)
        # Other code can see these while a piece is running, so the piece must assign them in place.
        self.shared = self.nonlocals | (self.locals & liveness.read(*(n for n in inside if isinstance(n, _LAZY))))
        everywhere = [node for statement in body for node in ast.walk(statement)]
        rebound = {name for node in everywhere if isinstance(node, ast.Nonlocal) for name in node.names}
        rebound.update(node.target.id for node in everywhere if isinstance(node, ast.NamedExpr))
        self.steady = self.locals - rebound  # no expression can change these
        self.temporaries: set[str] = set()
