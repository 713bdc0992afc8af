"""Size limits for text files and archives, checked before decompression can exhaust the memory."""

import gzip
import io
import math
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from outlast.errors import InputError

MAX_COMPRESSION_RATIO = 500  # real tables reach 3 to 100, and deflate can reach 1,000
MAX_UNCHECKED_BYTES = 100 << 20  # smaller content may have any ratio
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, UnicodeError)
_CHUNK_LENGTH = 1 << 20


def check_size(name: str, size: int, max_size: float, compressed_size: int | None = None) -> None:
    """Reject the file `name` if its decompressed `size` in bytes, or its compression ratio, exceeds the limit."""
    if size > max_size:
        raise InputError(f"{name!r} holds more than {max_size / 2**30:g} GB, the limit; use fewer rows or columns.")
    if compressed_size is not None and size > max(MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * compressed_size):
        raise InputError(
            f"{name!r} decompresses to more than {MAX_COMPRESSION_RATIO} times its size, the limit; check its source."
        )


def check_archive(name: str, archive: zipfile.ZipFile, max_size: int, compressed_size: int) -> None:
    check_size(name, sum(entry.file_size for entry in archive.infolist()), max_size, compressed_size)
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in archive.infolist()):
        raise zipfile.BadZipFile("only stored and deflated entries can be read in bounded memory")


def read_text(file: Path, encoding: str, max_size: int, errors: str = "strict") -> str:
    size = file.stat().st_size
    check_size(file.name, size, max_size)
    if _is_gzipped(file) and size * MAX_COMPRESSION_RATIO > max_size:  # check the size in a first pass that keeps none
        deque(iter_text_chunks(file, encoding, max_size, errors), maxlen=0)
    return "".join(iter_text_chunks(file, encoding, max_size, errors))


def iter_text_chunks(file: Path, encoding: str, max_size: float = math.inf, errors: str = "strict") -> Iterator[str]:
    """Yield the text of `file`, which may be gzipped, with Unix line endings and no byte-order mark."""
    size = 0
    line_number = 1
    try:
        with (
            file.open("rb") as raw,
            io.TextIOWrapper(gzip.GzipFile(fileobj=raw) if _is_gzipped(file) else raw, encoding, errors) as stream,
        ):
            while chunk := stream.read(_CHUNK_LENGTH):
                text = chunk if size else chunk.removeprefix("\ufeff")
                size += len(chunk)
                check_size(file.name, size, max_size, raw.tell() if _is_gzipped(file) else None)
                line_number += text.partition("\0")[0].count("\n")
                if "\0" in text:
                    raise InputError(
                        f"{file.name!r} has a zero byte in line {line_number}. It is damaged, is not in the format of "
                        "its file extension, or needs --encoding utf-16."
                    )
                yield text
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{file.name!r} is not {encoding} text. Save it as UTF-8, or name its encoding, as in --encoding cp1252 "
            "or --encoding utf-16. Any other format needs its file extension, such as .xlsx or .gz."
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{file.name!r} is a damaged gzip file; copy it again.") from error


def _is_gzipped(file: Path) -> bool:
    return file.suffix.lower() == ".gz"
