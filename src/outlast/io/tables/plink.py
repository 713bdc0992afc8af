"""`read_plink`: the .bed, .bim and .fam files of a PLINK 1 binary fileset."""

from pathlib import Path

import numpy as np
import pandas as pd

from outlast.errors import InputError, format_count, format_list
from outlast.io.files import PathLike
from outlast.io.parsing.columns import read_finite_numbers, reject_rows
from outlast.io.tables.genotypes import BED_HEADER, BedFile, GenotypeTable

PLINK_SUFFIXES = (".bed", ".bim", ".fam")
_BIM_FIELDS = ("chromosome", "id", "centimorgans", "position", "counted_allele", "other_allele")
_FAM_FIELDS = ("family", "id", "father", "mother", "sex", "phenotype")
_REMEDY = "write the fileset again with plink --make-bed"


def read_plink(prefix: PathLike) -> GenotypeTable:
    """Open a PLINK binary fileset without reading its genotypes.

    Parameters
    ----------
    prefix : str or os.PathLike
        The path of the .bed, .bim and .fam files, with or without one of those suffixes.

    Returns
    -------
    GenotypeTable
        Samples by variants. A cell counts the first allele of the .bim file (A1), and is NaN if the genotype is
        missing. A column is named by the variant's id and that allele, as in "rs123_A". An id that is "." or repeated
        is replaced by the locus and alleles, as in "1:5000:A:G_A". `index` holds the individual ids of the .fam file,
        or "FAMILY_ID" if they are unique only within families.
    """
    bed, bim, fam = list_plink_files(prefix)
    if not bed.exists() and bed.with_suffix(".pgen").exists():
        raise InputError(f"{bed.stem!r} is in the .pgen format of PLINK 2; convert it with plink2 --make-bed.")
    with bed.open("rb") as stream:
        if stream.read(len(BED_HEADER)) != BED_HEADER:
            raise InputError(f"{bed.name!r} is not a variant-major PLINK .bed file; {_REMEDY}.")
    variants, samples = _read_fields(bim, _BIM_FIELDS), _read_fields(fam, _FAM_FIELDS)
    expected_size = len(BED_HEADER) + -(-len(samples) // 4) * len(variants)
    if bed.stat().st_size != expected_size:
        raise InputError(
            f"{bed.name!r} has {bed.stat().st_size:,} bytes, but {format_count(len(samples), 'sample')} in "
            f"{fam.name!r} and {format_count(len(variants), 'variant')} in {bim.name!r} need {expected_size:,}. It is "
            f"truncated or they do not belong together; {_REMEDY}."
        )
    notes: list[str] = []
    variants["key"] = _build_variant_keys(variants, notes)
    variants["position"] = _read_positions(variants["position"], bim)
    file = BedFile(bed.absolute(), len(samples), len(variants), np.arange(len(samples)))
    table = GenotypeTable.from_variants(file, variants, _build_sample_ids(samples, notes))
    table.attrs["notes"] = notes
    return table


def list_plink_files(prefix: PathLike) -> list[Path]:
    """Return the paths of the .bed, .bim and .fam files. `prefix` may contain full stops, as in "chr1.qc"."""
    path = Path(prefix)
    stem = path.with_suffix("") if path.suffix in PLINK_SUFFIXES else path
    return [Path(f"{stem}{suffix}") for suffix in PLINK_SUFFIXES]


def _read_fields(file: Path, names: tuple[str, ...]) -> pd.DataFrame:
    try:
        table = pd.read_csv(file, sep=r"\s+", header=None, dtype=str, na_filter=False)
    except ValueError as error:
        raise InputError(f"{file.name!r} cannot be read ({str(error).strip()}); {_REMEDY}.") from error
    if table.shape[1] != len(names):
        raise InputError(f"{file.name!r} has {table.shape[1]} fields in its first line, not {len(names)}; {_REMEDY}.")
    reject_rows((table.iloc[:, -1] == "").to_numpy(), file.name, f"has fewer than {len(names)} fields", _REMEDY)
    return table.set_axis(names, axis=1)


def _read_positions(column: pd.Series, file: Path) -> np.ndarray:
    try:
        return column.astype("int64").to_numpy()
    except ValueError:  # R writes 100000 as 1e+05
        return read_finite_numbers(column, f"position in {file.name}").astype(np.int64)


def _build_variant_keys(variants: pd.DataFrame, notes: list[str]) -> pd.Series:
    """Return a unique id for each variant, which does not depend on which allele is counted."""
    keys = variants["id"]
    is_replaced = (keys == ".") | keys.duplicated(keep=False)
    if not is_replaced.any():
        return keys
    replaced = variants[is_replaced]
    first, second = np.sort(replaced[["counted_allele", "other_allele"]].to_numpy(), axis=1).T
    keys = keys.mask(is_replaced, replaced["chromosome"] + ":" + replaced["position"] + ":" + first + ":" + second)
    notes.append(
        f"Named by locus and alleles, since their ids are '.' or repeated: {format_count(len(replaced), 'variant')} "
        f"({format_list(keys[is_replaced], 3)})."
    )
    occurrence = keys.groupby(keys).cumcount() + 1
    return keys.mask(occurrence > 1, keys + "." + occurrence.astype(str))


def _build_sample_ids(samples: pd.DataFrame, notes: list[str]) -> pd.Index:
    ids = samples["id"]
    if not ids.is_unique and (qualified := samples["family"] + "_" + ids).is_unique:
        notes.append(f"Individual ids repeat across families, so samples are named like {qualified.iloc[0]!r}.")
        ids = qualified
    return pd.Index(ids, name="sample")
