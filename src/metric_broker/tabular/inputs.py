"""Opens a file or standard input as Parquet or as UTF-8 text, converting workbooks and other encodings."""

import csv
import io
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date, time
from pathlib import Path
from typing import Any

import pyarrow as pa

from metric_broker.model.errors import BadRequestError
from metric_broker.tabular.cells import classify_cell, normalize_name

_HEAD_BYTES = 2 << 20
_HEAD_LINES = 1000
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh9": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_COMPRESSED_SUFFIXES = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_TYPICAL_COMPRESSION_RATIO = 6
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True, slots=True)
class InputFile:
    path: Path
    """A regular file, which may be a temporary copy."""
    stem: str | None
    """The name without its suffixes; None for standard input or a pipe."""
    is_parquet: bool = False
    compression: str | None = None

    def open(self) -> pa.NativeFile:
        return pa.input_stream(self.path, compression=self.compression)

    @property
    def estimated_size(self) -> int:
        return max(self.path.stat().st_size, 1) * (_TYPICAL_COMPRESSION_RATIO if self.compression else 1)

    @property
    def head_lines(self) -> list[str]:
        with open_text(self, "utf-8-sig") as text:
            return text.readlines(_HEAD_BYTES)[:_HEAD_LINES]


@contextmanager
def open_input(path: Path, encoding: str | None = None, sheet: str | None = None) -> Iterator[InputFile]:
    """`path` is `-` for standard input."""
    with tempfile.TemporaryDirectory() as name:
        temporary_directory = Path(name)
        file = _make_seekable(path, temporary_directory / "input")
        with file.path.open("rb") as stream:
            signature = stream.read(4)
        if signature in _WORKBOOK_SIGNATURES:
            yield _convert_workbook(file, sheet, temporary_directory / "sheet.csv")
        elif sheet is not None:
            raise BadRequestError(f"--sheet {sheet} needs a workbook, and {path} is none")
        elif signature == b"PAR1":
            yield replace(file, is_parquet=True)
        else:
            by_signature = [name for prefix, name in _COMPRESSIONS.items() if signature.startswith(prefix)]
            file = replace(file, compression=next(iter(by_signature), _COMPRESSED_SUFFIXES.get(path.suffix)))
            yield _convert_to_utf8(file, encoding or _detect_encoding(file), temporary_directory / "utf-8")


@contextmanager
def open_text(file: InputFile, encoding: str) -> Iterator[io.TextIOWrapper]:
    try:
        with io.TextIOWrapper(file.open(), encoding, newline="") as text:
            yield text
    except LookupError as error:
        if type(error) is not LookupError:
            raise
        raise BadRequestError(f"--encoding must be like cp1252 or utf-16, not {encoding!r}") from None
    except UnicodeError:
        raise build_encoding_error(encoding.removesuffix("-sig")) from None


def build_encoding_error(encoding: str) -> BadRequestError:
    return BadRequestError(f"The file is not {encoding} text: pass its --encoding, such as cp1252 or shift_jis")


def _make_seekable(path: Path, copy_path: Path) -> InputFile:
    is_standard_input = str(path) == "-"
    if path.is_file() and not is_standard_input:
        stem = Path(path.stem).stem if path.suffix in _COMPRESSED_SUFFIXES else path.stem
        return InputFile(path, None if path.parts[:2] == ("/", "dev") else normalize_name(stem))
    if not is_standard_input and (path.is_dir() or not path.exists()):
        raise BadRequestError(f"{path} is a directory, not a file" if path.exists() else f"There is no file {path}")
    with copy_path.open("wb") as copy:
        if is_standard_input:
            shutil.copyfileobj(sys.stdin.buffer, copy)
        else:
            with path.open("rb") as pipe:
                shutil.copyfileobj(pipe, copy)
    return InputFile(copy_path, None)


def _detect_encoding(file: InputFile) -> str:
    import charset_normalizer

    with file.open() as stream:
        data = stream.read(_HEAD_BYTES)
    if len(data) == _HEAD_BYTES:  # An even offset beside a line feed splits no character.
        data = data[: (data.rfind(b"\n") + 1) & ~1]
    match = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None:
        raise build_encoding_error("Parquet, a workbook, or UTF-8, UTF-16 or Windows-1252")
    return match.encoding


def _convert_to_utf8(file: InputFile, encoding: str, output_path: Path) -> InputFile:
    if encoding in ("utf_8", "utf-8"):
        return file
    # Arrow would decode on its own thread, which calls Python, and that can hang the exit after an error.
    with open_text(file, encoding) as text, output_path.open("w", encoding="utf-8", newline="") as output:
        shutil.copyfileobj(text, output)
    return InputFile(output_path, file.stem)


def _convert_workbook(file: InputFile, sheet: str | None, output_path: Path) -> InputFile:
    """Write one sheet as CSV, with its row numbers unchanged."""
    import python_calamine

    try:
        with file.path.open("rb") as stream:
            workbook = python_calamine.CalamineWorkbook.from_filelike(stream)
        names = workbook.sheet_names
        if sheet is None:
            sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
            filled = (
                names[:1]
                if len(names) == 1
                else [candidate.name for candidate in sheets if _has_table(candidate.to_python(nrows=_HEAD_LINES))]
            )
        else:
            filled = [name for name in names if name.casefold() == sheet.casefold()]
            filled = filled or [name for number, name in enumerate(names, 1) if str(number) == sheet]
        if len(filled) != 1:
            received = "" if sheet is None else f", not {sheet!r}"
            raise BadRequestError(
                f"Pass --sheet with one of the workbook's sheets, {', '.join(map(repr, names))}{received}"
            )
        try:
            worksheet = workbook.get_sheet_by_name(filled[0], load_merged_cells=True)
        except python_calamine.MergedCellsNotSupported:  # OpenDocument
            worksheet = workbook.get_sheet_by_name(filled[0], load_merged_cells=False)
        rows = worksheet.to_python(skip_empty_area=False)
    except python_calamine.CalamineError as error:
        raise BadRequestError(f"The file is not a readable Excel or OpenDocument workbook: {error}") from None
    for (first_row, column), (last_row, _) in worksheet.merged_cell_ranges or ():
        # A date or a sensor's name that is merged down applies to each of its rows; a reading was taken once.
        for row in rows[first_row + 1 : last_row + 1]:
            if column < len(row) and isinstance(rows[first_row][column], str | date):
                row[column] = rows[first_row][column]
    with output_path.open("w", encoding="utf-8", newline="") as output:
        csv.writer(output).writerows(map(_format_cell, row) for row in rows)
    return InputFile(output_path, f"{file.stem} {filled[0]}" if sheet and file.stem else file.stem)


def _has_table(rows: list[list[Any]]) -> bool:
    return any(len(row) > 1 and any(classify_cell(str(cell)).is_data for cell in row) for row in rows)


def _format_cell(value: object) -> object:
    if isinstance(value, date | time):
        return value.isoformat()
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
