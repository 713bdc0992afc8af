"""Read multiple sequence alignment files."""

import io
from pathlib import Path

lazy from Bio.AlignIO.StockholmIO import StockholmIterator
lazy from Bio.SeqIO.FastaIO import SimpleFastaParser

from outlast.errors import InputError
from outlast.graphical.alignments import MAX_SEQUENCES, parse_sequences
from outlast.io.decompression import read_text
from outlast.io.files import PathLike

MAX_FILE_BYTES = 2 << 30


def read_alignment(path: PathLike, encoding: str = "utf-8") -> list[str]:
    """Read a multiple sequence alignment.

    Parameters
    ----------
    path : path
        A FASTA, A2M, A3M or Stockholm file, which may be compressed with gzip.
    encoding : str, default="utf-8"
        The text encoding.

    Returns
    -------
    list of str
        The sequences in upper case, without their insertions.
    """
    text = read_text(Path(path), encoding, MAX_FILE_BYTES, errors="replace")  # only titles can be non-ASCII
    if text.count("\n>") > MAX_SEQUENCES:
        raise InputError(f"{str(path)!r} has more than {MAX_SEQUENCES:,} sequences, the limit; use fewer.")
    text = "\n".join(line.strip() for line in text.strip("\x1a \t\n").splitlines())
    if text.startswith("# STOCKHOLM"):
        names, sequences = _read_stockholm(text, path)
    else:
        body = text[text.find("\n>") + 1 :] if text.startswith(("#", ";")) else text
        if not body.startswith(">"):
            raise InputError(
                f"{str(path)!r} is not an alignment: FASTA and A2M begin with '>', Stockholm with '# STOCKHOLM'."
            )
        records = list(SimpleFastaParser(io.StringIO(body)))
        names, sequences = [title.split()[0] if title else "" for title, _ in records], [row for _, row in records]
    return [row.tobytes().decode() for row in parse_sequences(sequences, names)]


def _read_stockholm(text: str, path: PathLike) -> tuple[list[str], list[str]]:
    """Return the names and sequences. An RF annotation line, if present, marks the match columns."""
    if text.count("# STOCKHOLM") > 1:
        raise InputError(f"{str(path)!r} holds several alignments; put the one to fit in a file of its own.")
    parser = StockholmIterator(io.StringIO(text.replace("\t", " ")))
    try:
        reference = next(parser).column_annotations.get("reference_annotation")
    except (AssertionError, LookupError, StopIteration, TypeError, ValueError) as error:
        if rows := getattr(parser, "sequences", None):
            parse_sequences(rows)  # Biopython does not report which sequence has the wrong length
        raise InputError(
            f"{str(path)!r} is not a valid Stockholm file: {str(error)[:200] or 'no alignment'}."
        ) from error
    names, sequences = list(parser.sequences), list(parser.sequences.values())
    match_sites = [site for site, mark in enumerate(reference or "") if mark not in ".-~_"]
    if match_sites:
        sequences = ["".join(row[site] for site in match_sites).upper() for row in sequences]
    return names, sequences
