"""The exception and the warning that jaxstable adds."""


class ControlFlowError(TypeError):
    """Python control flow on a traced value, or a write of one, that cannot be compiled as written.

    The message names the file and line, what stands in the way, and the remedy. For example, the arms of

        @jax.jit
        @cond_dispatch
        def trim(x):
            return x[:2] if x.sum() > 0 else x

    have different shapes, and one `jax.jit` program has one result shape. Without the outer `jax.jit`,
    each arm gets an executable of its own.
    """

    __module__ = "jaxstable"


class RecompileWarning(UserWarning):
    """One function keeps being traced or compiled again. The message gives the latest cause, and the remedy."""

    __module__ = "jaxstable"
