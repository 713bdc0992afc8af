"""The transitions of a model and their coefficients, from the options `transitions`, `shared` and `restricted`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from outlast.data.encoding import Encoder
from outlast.data.encoding.term_names import TermNameIndex
from outlast.data.outcome import Outcome
from outlast.data.transitions import get_state_codes, list_transitions
from outlast.errors import InputError, format_list
from outlast.io.notes import Note, NoteTemplate
from outlast.io.parsing import columns
from outlast.numerics.arrays import Index, Mask

type TransitionNames = str | Sequence[str]
type SharingSets = TransitionNames | Sequence[Sequence[str]]
type Shared = SharingSets | Mapping[str, SharingSets] | None
type Restricted = Mapping[str, TransitionNames] | None

EXCLUDED = -1
_ARROW = re.compile("->|→")
_NO_EVENTS = "Not fitted, for lack of events, and so predicted never to occur: {transitions:30}."
EXPECTED_WITHOUT_EVENTS = NoteTemplate("transitions_without_events", _NO_EVENTS, is_warning=True)
OTHERS_WITHOUT_EVENTS = NoteTemplate("transitions_without_events", _NO_EVENTS)
SHARED_TERMS = NoteTemplate(
    "shared_terms", "The transitions {transitions:30} share the coefficients of {terms}, and are corrected together."
)
RESTRICTED_TERM = NoteTemplate("restricted_term", "{term!r} affects only {transitions:30}.")


class TransitionGroup(NamedTuple):
    """Transitions that are linked by shared coefficients, and so have one likelihood.

    Its coefficient c multiplies the design's column `columns[c]` in each of the `members` m with `is_active[m, c]`.
    """

    members: Index
    columns: Index
    is_active: Mask


def format_transition(states: Sequence[str], source: int, target: int) -> str:
    return f"{states[source]} -> {states[target]}"


def parse_transitions(names: object, states: Sequence[str], option: str) -> tuple[Mask, Mask]:
    """Return the transitions that `names` select, as states by states, and those among them named without "*"."""
    items = [names] if isinstance(names, str) or not isinstance(names, Sequence) else names
    is_selected, is_explicit = np.zeros((2, len(states), len(states)), dtype=bool)
    for name in items:
        source, target = _parse_transition(name, states, option)
        is_selected[source, target] = True
        is_explicit[source, target] = isinstance(source, int) and isinstance(target, int)
    return is_selected, is_explicit


def _parse_transition(name: object, states: Sequence[str], option: str) -> tuple[int | slice, int | slice]:
    """A state's label may itself contain an arrow, so each arrow in `name` is tried."""
    text = name if isinstance(name, str) else ""
    for arrow in _ARROW.finditer(text):
        labels = text[: arrow.start()].strip(), text[arrow.end() :].strip()
        source, target = (slice(None) if label == "*" else columns.NameIndex(states).find(label) for label in labels)
        if source is not None and target is not None:
            return source, target
    raise InputError(
        f"{option} names {name!r}, which is not a transition. Write it as 'FROM -> TO', with * for any state; the "
        f"states are {format_list(states, 12)}."
    )


@dataclass(frozen=True)
class TransitionStructure:
    """The transitions with events in the fitted rows `y`, and the options that assign coefficients to them."""

    y: Outcome
    encoder: Encoder
    allowed: TransitionNames | None
    shared: Shared
    restricted: Restricted

    @cached_property
    def pairs(self) -> tuple[Index, Index]:
        """The source and the target state of each transition."""
        return list_transitions(self.y)

    @cached_property
    def names(self) -> list[str]:
        return [format_transition(self.y.states, *pair) for pair in zip(*self.pairs, strict=True)]

    def reject_disallowed(self, all_rows: Outcome) -> None:
        """Raise InputError for a row of the user's outcome `all_rows` whose transition is not among `allowed`."""
        if self.allowed is None:
            return
        from_state, to_state = get_state_codes(all_rows)
        is_allowed = parse_transitions(self.allowed, all_rows.states, "transitions")[0]
        if (is_invalid := all_rows.event & ~is_allowed[from_state, to_state]).any():
            source, target = from_state[is_invalid][0], to_state[is_invalid][0]
            problem = f"has the transition {format_transition(all_rows.states, source, target)!r}"
            remedy = "correct the rows, or add it to transitions= (--transition)"
            columns.reject_rows((from_state == source) & (to_state == target), all_rows.source.event, problem, remedy)

    def reject_late_variable(self, variable: int, state: int) -> None:
        """Raise InputError if `variable`, which is recorded only after `state`, affects a transition from it."""
        encoder, sources = self.encoder, self.pairs[0]
        is_used = (self.owners[sources == state] != EXCLUDED).any(axis=0)
        for term in encoder.terms:
            if variable in term.sources and is_used[encoder.term_columns[term.name]].any():
                later = self.y.states[sources[sources != state][-1]] if (sources != state).any() else "FROM"
                raise InputError(
                    f"{encoder.variables[variable].name!r} is empty in every row in the state "
                    f"{self.y.states[state]!r}, and is recorded only later, so it cannot predict the transitions from "
                    "that state. Name those that it affects, as in "
                    f"restricted={{{term.name!r}: '{later} -> *'}} (--restricted)."
                )

    def list_groups(self) -> list[TransitionGroup]:
        owners = self.owners
        labels = np.arange(len(owners))
        for member, row in enumerate(owners):
            linked = labels[np.append(np.unique(row[row != EXCLUDED]), member)]
            labels[np.isin(labels, linked)] = linked.min()
        groups = []
        for label in np.unique(labels):
            members = np.flatnonzero(labels == label)
            design_columns, positions = np.nonzero((owners[members] == members[:, None]).T)
            is_active = owners[members][:, design_columns] == members[positions]
            groups.append(TransitionGroup(members, design_columns, is_active))
        return groups

    def build_notes(self, all_rows: Outcome) -> Iterator[Note]:
        """Describe the options, and the transitions without events. `all_rows` includes rows that were left out."""
        yield from self._describe_missing_transitions(all_rows)
        terms_by_members: dict[tuple[int, ...], list[str | None]] = {}
        for term, names in self._iterate_sharing_sets():
            if len(members := self._select_members(names, "shared")) > 1:
                terms_by_members.setdefault(tuple(members.tolist()), []).append(term)
        for indices, terms in terms_by_members.items():
            listing = "all covariates" if None in terms else format_list(terms, 30)
            yield SHARED_TERMS(transitions=[self.names[index] for index in indices], terms=listing)
        for term, names in (self.restricted or {}).items():
            if len(members := self._select_members(names, "restricted")):
                yield RESTRICTED_TERM(term=term, transitions=[self.names[index] for index in members])

    @cached_property
    def owners(self) -> Index:
        """Transitions by design columns: the first transition with the same coefficient, or `EXCLUDED`."""
        count = len(self.names)
        owners = np.repeat(np.arange(count)[:, None], len(self.encoder.column_names), axis=1)
        is_excluded = np.zeros(owners.shape, dtype=bool)
        if not isinstance(self.restricted or {}, Mapping):
            raise InputError("restricted must map a term to its transitions, as in {'stage': 'entry -> relapse'}.")
        for term, names in (self.restricted or {}).items():
            others = np.delete(np.arange(count), self._select_members(names, "restricted"))
            is_excluded[np.ix_(others, self._select_columns(term, "restricted"))] = True
        for shared_term, shared_names in self._iterate_sharing_sets():
            if len(members := self._select_members(shared_names, "shared")):
                selected = self._select_columns(shared_term, "shared")
                block = owners[:, selected]
                is_linked = (block[:, None] == block[members]).any(axis=1)  # sets that overlap are joined
                owners[:, selected] = np.where(is_linked, block[members].min(axis=0), block)
        # An excluded transition cannot own a coefficient, so the first included one takes it over.
        is_same = (owners[:, None] == owners) & ~is_excluded
        return np.where(is_excluded, EXCLUDED, is_same.argmax(axis=1))

    def _iterate_sharing_sets(self) -> Iterator[tuple[str | None, object]]:
        """Yield each term, or None for all terms, with a set of transitions that share it."""
        shared = self.shared
        items = shared.items() if isinstance(shared, Mapping) else () if shared is None else [(None, shared)]
        for term, sets in items:
            is_nested = isinstance(sets, Sequence) and any(isinstance(item, list | tuple) for item in sets)
            for names in sets if is_nested else [sets]:
                if np.count_nonzero(parse_transitions(names, self.y.states, "shared")[0]) < 2:
                    raise InputError(
                        f"shared needs two or more transitions in each set, as in '* -> death', but has {names!r}."
                    )
                yield None if term == "*" else term, names

    def _select_members(self, names: object, option: str) -> Index:
        return np.flatnonzero(parse_transitions(names, self.y.states, option)[0][self.pairs])

    def _select_columns(self, term: str | None, option: str) -> Index:
        """Return the design columns of a term, of every term that is a function of one variable, or of one column."""
        encoder = self.encoder
        if term is None:
            return np.arange(len(encoder.column_names))
        spans = {name: [index] for index, name in enumerate(encoder.column_names)}
        by_variable: dict[str, list[int]] = {}
        for candidate in encoder.computed_terms.values():
            if len(sources := set(candidate.sources)) == 1:
                name = encoder.variables[sources.pop()].name
                by_variable.setdefault(name, []).extend(encoder.term_columns[candidate.name])
        for name, span in encoder.term_columns.items():
            spans[name] = list(span)
        for name, indices in by_variable.items():
            spans[name] = sorted({*spans.get(name, ()), *indices})
        lookup = TermNameIndex(list(spans))
        if (index := lookup.find(str(term))) is None:
            terms = format_list(encoder.term_columns, 12)
            raise InputError(f"{option} names {term!r}, which is not a term; the terms are {terms}.")
        return np.array(spans[lookup.names[index]], np.intp)

    def _describe_missing_transitions(self, all_rows: Outcome) -> Iterator[Note]:
        """A transition is expected if an option names it, if its events were left out, or if a state needs it."""
        states, (sources, targets) = self.y.states, self.pairs
        codes = np.arange(len(states))
        from_state = get_state_codes(all_rows)[0]
        is_occupied, is_entered = np.isin(codes, from_state), np.isin(codes, targets)
        is_expected = np.zeros((len(states), len(states)), dtype=bool)
        is_expected[list_transitions(all_rows)] = True
        named = [*(names for _, names in self._iterate_sharing_sets()), *(self.restricted or {}).values()]
        for names in [*named, self.allowed or ()]:
            is_expected |= parse_transitions(names, states, "transitions")[1]
        if self.allowed is None:
            is_possible = np.outer(is_occupied, is_entered | ~is_occupied)
            is_expected |= is_possible & (~np.isin(codes, sources)[:, None] & ~is_occupied | ~is_occupied & ~is_entered)
        else:
            is_possible = parse_transitions(self.allowed, states, "transitions")[0] & is_occupied[:, None]
        is_missing = codes[:, None] != codes
        is_missing[sources, targets] = False
        for template, mask in (
            (EXPECTED_WITHOUT_EVENTS, is_expected),
            (OTHERS_WITHOUT_EVENTS, is_possible & ~is_expected),
        ):
            if len(pairs := np.argwhere(mask & is_missing)):
                yield template(transitions=[format_transition(states, *pair) for pair in pairs])
