"""Runs a program one operation at a time, as `jax.debug_nans` does to find the one that made a NaN."""

from jaxstable.compat import equations, primitives
from jaxstable.compat.classes import Equation
from jaxstable.programs.interpreter import Arrays, Interpreter


class StepByStep(Interpreter):
    """For concrete operands. It goes into the branch that is taken, and adds the user's line to the error."""

    def apply(self, eqn: Equation, operands: Arrays) -> Arrays:
        name = equations.name_of(eqn)
        if name == primitives.COND and equations.can_enter(eqn):
            return self.run(equations.branches_of(eqn)[int(operands[0])], *operands[1:])
        if name == primitives.JIT and equations.can_enter(eqn):
            return self.run(equations.body_of(eqn), *operands)
        try:
            return equations.bind(eqn, operands)
        except FloatingPointError as error:
            if name != primitives.SHARD_MAP:
                error.add_note(f"That operation was traced at {equations.users_line(eqn)}.")
            raise
