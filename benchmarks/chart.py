"""Draws the README's chart of the ordinary programs."""

import pathlib

import jax
import matplotlib
from matplotlib.figure import Figure

PATH = pathlib.Path(__file__).parent.parent / "docs" / "speed.svg"
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "jaxstable", "font.size": 9}


@matplotlib.rc_context(_STYLE)
def draw(ratios, path=PATH):
    """`ratios` has, for each program, the time under `cond_dispatch` and in eager Python, over the expert's."""
    figure = Figure(figsize=(6.6, 0.9 + 0.27 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    ours, eager = zip(*ratios.values())
    axes.hlines(list(ratios), ours, eager, color="#d0d7de", zorder=1)
    axes.axvline(1, color="#57606a", linewidth=0.8, linestyle=":", zorder=1)
    for values, label, colour, side in ((ours, "with @cond_dispatch", "#0969da", -1), (eager, "without", "#8c959f", 1)):
        axes.scatter(values, list(ratios), color=colour, label=label, zorder=2)
        for name, value in zip(ratios, values):
            place = {"xytext": (7 * side, 0), "textcoords": "offset points", "ha": "left" if side > 0 else "right"}
            axes.annotate(
                f"{value:.{1 if value < 10 else 0}f}\N{MULTIPLICATION SIGN}", (value, name), va="center", **place
            )
    axes.set(xscale="log", xlim=(min(*ours, 1) / 2.5, max(eager) * 3), ylim=(len(ratios) - 0.5, -0.5))
    axes.set_xlabel(f"Time over that of hand-written JAX ({jax.default_backend().upper()}, jax {jax.__version__})")
    axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.tick_params(which="both", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})
    return path
