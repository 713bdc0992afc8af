"""The jobs of the speed table, by section. The deep models come last, since JAX is not fork-safe.

Each `build_` function takes a size and returns a `Comparison`. In peers' tables, `t` is the time and `e` the event.
"""

from . import commands, cox, deep, metrics, predictions, recurrent_events, regressions, splines, survival_models

SECTIONS = {
    "Cox regression": cox.JOBS,
    "Penalties and other regressions": regressions.JOBS,
    "Beyond Cox's model": survival_models.JOBS,
    "Long tables and recurrent events": recurrent_events.JOBS,
    "Splines": splines.JOBS,
    "Predictions and checks": predictions.JOBS,
    "Metrics": metrics.JOBS,
    "Commands": commands.JOBS,
    "Deep models": deep.JOBS,
}
