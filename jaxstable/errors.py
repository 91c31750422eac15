"""The exception and the warning that jaxstable adds."""


class ControlFlowError(TypeError):
    """Python control flow on a traced value that cannot be compiled as written.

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
    """One function has been compiled many times. The message gives the latest cause."""

    __module__ = "jaxstable"
