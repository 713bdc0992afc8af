"""Notes as records."""

import numpy as np
import pytest

import outlast as ol
from outlast.errors import OutlastWarning
from outlast.io.notes import Note, NoteTemplate, emit_warnings


@pytest.mark.parametrize(
    ("template", "value", "expected"),
    [
        ("{value:count row}", 1, "1 row"),
        ("{value:count stratum/strata}", 1200, "1,200 strata"),
        ("{value}", ["a", "b"], "'a', 'b'"),
        ("{value:1}", ["a", "b", "c"], "'a' and 2 more"),
        ("{value:.1%}", 0.25, "25.0%"),
        ("{value!r}", "{age}", "'{age}'"),
    ],
)
def test_template_formats_its_values(template, value, expected):
    assert str(NoteTemplate("example", template)(value=value)) == expected


def test_values_become_plain_data():
    template = NoteTemplate("example", "{count} of {names}", is_warning=True)
    note = template(count=np.int64(2), names=np.array(["a"]))
    assert note == Note("example", frozendict(count=2, names=("a",)), "2 of 'a'", is_warning=True)
    assert (type(note.values["count"]), type(note.values["names"][0])) == (int, str)


def test_only_warning_notes_are_emitted_and_they_point_at_the_caller():
    notes = [NoteTemplate("remark", "A remark.")(), NoteTemplate("problem", "A problem.", is_warning=True)()]
    with pytest.warns(OutlastWarning) as caught:
        emit_warnings(notes)
    assert [(str(warning.message), warning.filename) for warning in caught] == [("A problem.", __file__)]


def test_a_fit_warns_at_the_caller_and_its_notes_survive_saving(tmp_path):
    with pytest.warns(OutlastWarning) as caught:
        model = ol.Potts(alphabet="dna").fit(["ACGT", "ACNA", "AGGT"])
    assert {warning.filename for warning in caught} == {__file__}
    assert [note.code for note in model.model_.notes] == ["unknown_residues", "constant_sites", "few_sequences"]
    assert model.notes_[:2] == (
        "Counted as gaps: 1 unknown residue ('N').",
        "These sites are constant, and get no couplings: 1.",
    )
    model.save(tmp_path / "potts.outlast", keep_private=True)
    assert ol.load(tmp_path / "potts.outlast").model_.notes == model.model_.notes
