"""Parse aligned strings, and encode their letters as integers with 0 for a gap."""

import string
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from outlast.errors import InputError, format_count, format_list
from outlast.graphical.parameters import Codes
from outlast.io.notes import Note, NoteTemplate

ALPHABETS = frozendict(protein="-ACDEFGHIKLMNPQRSTVWY", dna="-ACGT", rna="-ACGU")
MAX_SEQUENCES = 1_000_000
# HH-suite stores secondary structure and solvent accessibility as records with these names.
ANNOTATION_RECORDS = frozenset({"ss_pred", "ss_conf", "ss_dssp", "sa_pred", "sa_conf", "sa_dssp", "aa_pred", "aa_dssp"})
GAP_CHARACTERS = b"-.~_"
RESIDUE_CHARACTERS = (string.ascii_uppercase + "?*").encode()
INSERTION_CHARACTERS = (string.ascii_lowercase + ".").encode()
_UNKNOWN_RESIDUES = NoteTemplate("unknown_residues", "Counted as gaps: {count:count unknown residue} ({residues}).")


def parse_sequences(sequences: object, names: Sequence[str] | None = None) -> Codes:
    """Return sequences by sites as upper-case ASCII, without the insertions: lower-case letters and dots."""
    if isinstance(sequences, Mapping):
        names, sequences = list(map(str, sequences)), sequences.values()
    if isinstance(sequences, str | bytes | Path) or not np.iterable(sequences):
        raise InputError("Give a list of aligned strings. outlast.graphical.read_alignment reads one from a file.")
    if names is not None:
        records = [record for record in zip(names, sequences, strict=True) if record[0] not in ANNOTATION_RECORDS]
        names, sequences = [name for name, _ in records], [sequence for _, sequence in records]
    rows = [_as_bytes(sequence, index, names) for index, sequence in enumerate(sequences)]
    if not 2 <= len(rows) <= MAX_SEQUENCES:
        raise InputError(
            f"The alignment has {format_count(len(rows), 'sequence')}; it needs from 2 to {MAX_SEQUENCES:,}."
        )
    if not any(row.lower() != row for row in rows):  # all in lower case, as some aligners write nucleotides
        rows = [row.upper() for row in rows]
    matched = [row.translate(None, INSERTION_CHARACTERS) for row in rows]
    # In rows of one length, a dot is a gap unless its whole column is an insertion.
    has_aligned_dots = len(set(map(len, rows))) == 1 and any(b"." in row for row in rows)
    if len(set(map(len, matched))) == 1 and not has_aligned_dots:
        return _as_table(matched)
    if len(set(map(len, rows))) > 1:
        # A dot pads an insertion in A2M, but is a gap in other formats. Report the more consistent lengths.
        lengths = max(list(map(len, rows)), list(map(len, matched)), key=lambda values: max(Counter(values).values()))
        modal_length = Counter(lengths).most_common(1)[0][0]
        index = next(index for index, length in enumerate(lengths) if length != modal_length)
        raise InputError(
            f"{_format_sequence(index, names)} has {format_count(lengths[index], 'site')} where others have "
            f"{modal_length:,}; align the sequences first, or remove it."
        )
    table = _as_table(rows)
    has_residue = np.isin(table, list(RESIDUE_CHARACTERS)).any(axis=0)
    is_insertion = np.isin(table, list(INSERTION_CHARACTERS)).any(axis=0) & ~has_residue
    return _as_table([row.tobytes().upper() for row in table[:, ~is_insertion]])


def choose_alphabet(table: Codes, alphabet: object) -> str:
    if not isinstance(alphabet, str) or alphabet == "":
        raise InputError(f"alphabet must be 'auto', 'protein', 'dna', 'rna' or a string of letters, not {alphabet!r}.")
    if alphabet != "auto":
        return resolve_alphabet(alphabet)
    counts = np.bincount(table.ravel(), minlength=256)
    letters = {letter: counts[ord(letter)] for letter in string.ascii_uppercase if counts[ord(letter)]}

    def compute_fraction(subset: str) -> float:
        return sum(letters.get(letter, 0) for letter in subset) / max(sum(letters.values()), 1)

    if compute_fraction("ACGTUN") > 0.95:
        return ALPHABETS["rna" if compute_fraction("U") > compute_fraction("T") else "dna"]
    is_protein = compute_fraction(ALPHABETS["protein"] + "X") > 0.95 or not letters
    return ALPHABETS["protein"] if is_protein else "-" + "".join(letters)


def resolve_alphabet(alphabet: str) -> str:
    letters = ALPHABETS.get(alphabet.lower(), alphabet)
    is_valid = len(set(letters)) == len(letters) > 1 and letters.isascii() and letters == letters.upper()
    if not is_valid or "-" in letters[1:]:
        raise InputError(
            f"alphabet must be 'protein', 'dna', 'rna', or distinct upper-case letters with any gap '-' first, "
            f"not {alphabet!r}."
        )
    return letters


def encode_letters(table: Codes, alphabet: str) -> tuple[Codes, list[Note]]:
    """Return the codes and notes. If `alphabet` has a gap, unknown and ambiguous residues are encoded as gaps."""
    lookup = np.full(256, 255, dtype=np.uint8)
    if alphabet[0] == "-":
        lookup[list(GAP_CHARACTERS + RESIDUE_CHARACTERS)] = 0
    if alphabet in (ALPHABETS["dna"], ALPHABETS["rna"]):
        lookup[list(b"TU")] = 4
    lookup[list(alphabet.encode())] = np.arange(len(alphabet))
    codes = lookup[table]
    if (codes == 255).any():
        index, site = np.unravel_index(codes.argmax(), codes.shape)
        raise InputError(
            f"Sequence {index + 1:,} has {chr(table[index, site])!r} at site {site + 1:,}, which is not in the "
            f"alphabet {alphabet!r}; correct it, or give another alphabet."
        )
    unknown = table[(codes == 0) & ~np.isin(table, list(GAP_CHARACTERS))] if alphabet[0] == "-" else table[:0, 0]
    if not len(unknown):
        return codes, []
    return codes, [_UNKNOWN_RESIDUES(count=len(unknown), residues=format_list(map(chr, np.unique(unknown))))]


def _as_bytes(sequence: object, index: int, names: Sequence[str] | None) -> bytes:
    """Convert a string, or a Biopython Seq or SeqRecord, and remove whitespace."""
    text = getattr(sequence, "seq", sequence)
    if not (isinstance(text, str) or hasattr(text, "translate")) or isinstance(text, bytes):
        raise InputError(
            f"{_format_sequence(index, names)} is of type {type(sequence).__name__}; give a list of aligned strings."
        )
    text = "".join(str(text).split())
    if not text.isascii():
        invalid = next(character for character in text if not character.isascii())
        raise InputError(
            f"{_format_sequence(index, names)} has {invalid!r}, which is not a residue or a gap; correct it."
        )
    return text.encode()


def _as_table(rows: list[bytes]) -> Codes:
    return np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), len(rows[0]))


def _format_sequence(index: int, names: Sequence[str] | None) -> str:
    return f"Sequence {index + 1:,}" + (f" ({names[index][:80]!r})" if names and names[index] else "")
