"""The exception and the warning that jaxstable adds."""


class ControlFlowError(TypeError):
    """Python that cannot be part of one program, where one is demanded.

    The message names the file and line, what stands in the way, and the remedy. For example, the arms of

        @jax.jit
        @cond_dispatch
        def trim(x):
            return x[:2] if x.sum() > 0 else x

    have different shapes, and one `jax.jit` program has one result shape. Without the outer `jax.jit`,
    each arm gets an executable of its own. Likewise, a direct call runs `float(x)` as a host step, which `jax.jit`,
    `vmap`, `scan`, `mode="device"` and the ahead-of-time methods do not allow.

    A direct call raises it too for what host steps cannot mend, such as a collective on which devices disagree, a
    host step that reads a per-device value, or a write that would leave a tracer behind.
    """

    __module__ = "jaxstable"


def make_final(error: ControlFlowError | None) -> None:
    """Mark a refusal that host steps cannot get around."""
    if error is not None:
        vars(error)["_is_final"] = True


def is_final(error: BaseException) -> bool:
    return "_is_final" in vars(error)


class RecompileWarning(UserWarning):
    """One function keeps being traced or compiled again. The message gives the latest cause, and the remedy."""

    __module__ = "jaxstable"
