"""The command line's options for multi-state outcomes, models and predictions."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

from outlast.cli.options import Text, Texts, drop_unset, format_flag, option
from outlast.errors import InputError

MULTI_STATE = "multi-state"


@dataclass(frozen=True)
class StateOptions:
    """The options of `outlast fit --model multi-state`."""

    initial_state: Annotated[Text, option("V", "Multi-state: where subjects start; by default 'entry'.")] = None
    from_state: Annotated[Text, option("COL", "Instead: each subject's first state, or each row's own.")] = None
    absorbing_state: Annotated[Texts, option("V", "A state that ends follow-up. Repeatable.")] = None
    clock: Annotated[Text, option("forward|reset", "Whether time restarts at each transition.")] = None
    transitions: Annotated[Texts, option("'A -> B,...'", "The possible transitions; by default those observed.")] = None
    shared: Annotated[
        Texts, option("'[TERM=]A -> C,B -> C'", "Transitions with the same coefficients; * is any state. Repeatable.")
    ] = None
    restricted: Annotated[Texts, option("'TERM=A -> B,...'", "A term of only these transitions. Repeatable.")] = None

    def check(self, model: str) -> None:
        if model != MULTI_STATE and (names := list(drop_unset(vars(self)))):
            raise InputError(f"{format_flag(names[0])} goes with --model {MULTI_STATE}.")
        if self.initial_state and self.from_state:
            raise InputError("--initial-state and --from-state both give the first state; leave one out.")

    def parse_parameters(self) -> dict[str, object]:
        """Return the arguments of `MultiStateCox` by keyword. None means that the user did not set one."""
        shared: dict[str, list[list[str]]] = {}
        for term, names in map(_parse_term_transitions, self.shared or ()):
            shared.setdefault(term or "*", []).append(names)
        restricted: dict[str, list[str]] = {}
        for term, names in map(_parse_term_transitions, self.restricted or ()):
            if not term:
                raise InputError("--restricted takes TERM=TRANSITIONS, as in 'stage=entry -> relapse'.")
            restricted.setdefault(term, []).extend(names)
        return {
            "clock": self.clock and self.clock.lower(),
            "transitions": self.transitions and _split_transitions(",".join(self.transitions)),
            "shared": shared or None,
            "restricted": restricted or None,
        }


@dataclass(frozen=True)
class StatePredictionOptions:
    """The options of `outlast predict` for a multi-state model."""

    start_time: Annotated[float | None, option("T", "Multi-state: predict from this time on.")] = None
    start_state: Annotated[Text, option("V", "The state at --start-time; by default the initial one.")] = None
    state_entry_time: Annotated[float | None, option("T", "With --clock reset: when that state was entered.")] = None
    intervals: Annotated[bool, typer.Option("--intervals", help="Add 95% limits for the state probabilities.")] = False

    @property
    def start(self) -> dict[str, Any]:
        """The keyword arguments of `MultiStateCox.predict_state_probabilities` that the user set."""
        return drop_unset(vars(self) | {"intervals": None})

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of `MultiStateCox.prediction_table` that the user set."""
        return self.start | ({"intervals": True} if self.intervals else {})

    def check(self, model: object, times: list[float]) -> None:
        if names := list(self.arguments):
            if not hasattr(model, "transitions_"):
                raise InputError(f"{format_flag(names[0])} goes with a model fitted by --model {MULTI_STATE}.")
            if self.intervals and not times:
                raise InputError("--intervals needs --times, as in --times 12,24.")


def _parse_term_transitions(text: str) -> tuple[str, list[str]]:
    term, _, names = text.rpartition("=")  # a level's name, as in "sex=M", has the sign too
    return term.strip(), _split_transitions(names)


def _split_transitions(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
