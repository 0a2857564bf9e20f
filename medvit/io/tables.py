"""Reading tables as spreadsheets save them, and writing tables that spreadsheets open safely."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from numbers import Number
from pathlib import Path

from medvit.atomic import atomic_path
from medvit.errors import MedvitError, abridge
from medvit.io.documents import read_text
from medvit.io.workbooks import WORKBOOK_SUFFIXES, read_sheets

TEXT_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES)
DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 50

# Quotes that are already there count too, so that adding one can always be undone.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=@]|\s*[-+](?![0-9.]+\Z))")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
_FORCED_TEXT = re.compile(r'="([^"]*)"')


class MissingColumns(MedvitError):
    """The file has no header row with the required columns, so it may be a table of something else."""


class Row(dict[str, str]):
    """Cells by lower-case column name.

    Attributes:
        line: where in the file they end.
        spelled: every cell, under its column's name as the header has it. A repeated or missing name gets a number.
    """

    line: int
    spelled: dict[str, str]


def read_table(path: Path, required_columns: Sequence[str], optional_columns: Sequence[str] = ()) -> list[Row]:
    """The rows below the header, as stripped text. Required and optional columns must not appear twice."""
    text = _only_sheet(path, required_columns)
    delimiter, header_line, header = _find_header(path, text, required_columns)
    for name in (*required_columns, *optional_columns):
        if header.count(name) > 1:
            raise MedvitError(f"{path}, line {header_line}: there are two columns named {name}. Rename one.")
    rows, names = [], dict[str, int]()
    for line, cells in _records(path, text, delimiter, skip_spaces=True):
        cells = [_clean(cell) for cell in cells]
        for i, name in enumerate(cells if line == header_line else ()):
            names[name if name and name not in names else f"{name or 'column'} {i + 1}"] = i
        if line <= header_line or not any(cells) or [column_key(cell) for cell in cells] == header:
            continue
        if any(cells[len(header) :]):
            raise MedvitError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} columns. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        row = Row((name, cell) for name, cell in zip(header, cells + [""] * len(header), strict=False) if name)
        row.line = line
        row.spelled = {name: cells[i] for name, i in names.items() if i < len(cells) and (header[i] or cells[i])}
        rows.append(row)
    return rows


def find_columns(path: Path, name: re.Pattern[str]) -> list[str]:
    """The lower-case column names that match, in a table of which nothing else is known."""
    rows = [row for text in _sheets(path).values() for row in _possible_headers(path, text)]
    return max(([cell for cell in cells if name.fullmatch(cell)] for _, _, cells in rows), key=len, default=[])


def write_table(path: Path, rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> None:
    """Write a UTF-8 CSV with `columns`, then every other key of the rows. No text in it runs as a formula."""
    columns = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_quote, columns))
        writer.writerows([_quote(row.get(name)) for name in columns] for row in rows)


def read_own_table(path: Path) -> list[dict[str, str]]:
    """The text that `write_table` was given, also after a spreadsheet has saved the file again."""
    text = read_text(path)
    first = re.match(rf'\s*(?:"[^"]*"|[^"\r\n{DELIMITERS}])*([{DELIMITERS}])', text)
    delimiter = first[1] if first else ","
    records = [(line, cells) for line, cells in _records(path, text, delimiter, skip_spaces=False) if any(cells)]
    header = [_unquote(name) for name in records[0][1]] if records else []
    rows = []
    for line, cells in records[1:]:
        if any(cells[len(header) :]):
            raise MedvitError(f"{path}, line {line}: {len(cells)} cells under {len(header)} columns.")
        if delimiter != ",":
            cells = [cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell for cell in cells]
        rows.append({name: _unquote(x) for name, x in zip(header, cells + [""] * len(header), strict=False) if name})
    return rows


def _sheets(path: Path) -> dict[str, str]:
    return read_sheets(path) if path.suffix.lower() in WORKBOOK_SUFFIXES else {"": read_text(path)}


def _only_sheet(path: Path, required: Sequence[str]) -> str:
    """The text of the one that has the columns, or else of the one that comes nearest."""
    sheets = _sheets(path)
    found = {
        name: max((len(set(required) & set(cells)) for *_, cells in _possible_headers(path, text)), default=0)
        for name, text in sheets.items()
    }
    if len(rivals := [name for name, count in found.items() if count == len(set(required))]) > 1:
        raise MedvitError(f"{path} has such a table in several sheets: {abridge(rivals)}. Keep one, or join them.")
    return sheets[max(found, key=found.__getitem__)] if sheets else ""


def _records(path: Path, text: str, delimiter: str, skip_spaces: bool) -> Iterator[tuple[int, list[str]]]:
    # Without `strict`, one unclosed quote swallows every row below it.
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=skip_spaces, strict=True)
    line = 0
    try:
        for cells in reader:
            line = reader.line_num
            yield line, cells
    except csv.Error as error:
        raise MedvitError(f"{path}, line {line + 1}: {error}. Check the quotes in that row.") from error


def _possible_headers(path: Path, text: str) -> list[tuple[str, int, list[str]]]:
    """The delimiter, line and names of each early row, under each delimiter."""
    candidates = []
    for delimiter in DELIMITERS:
        with suppress(MedvitError):  # A wrong delimiter upsets the quoting.
            for line, cells in islice(_records(path, text, delimiter, skip_spaces=True), MAX_TITLE_ROWS + 1):
                candidates.append((delimiter, line, [column_key(cell) for cell in cells]))
    return candidates


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    """The widest early row that has the required columns."""
    candidates = _possible_headers(path, text)
    best = max(candidates, key=lambda c: (len(set(required) & set(c[2])), len(set(c[2]) - {""})), default=(",", 0, []))
    if missing := [name for name in required if name not in best[2]]:
        found = abridge([name[:40] for name in best[2] if name], 12) or "nothing"
        raise MissingColumns(
            f"{path} has no column named {' or '.join(missing)}; its header holds: {found}. "
            f"The header needs {' and '.join(required)}."
        )
    return best


def _clean(cell: str) -> str:
    cell = cell.strip().strip("\u200b\ufeff")
    forced = _FORCED_TEXT.fullmatch(cell)  # ="007" is how exports make Excel keep leading zeros.
    return forced[1] if forced else _unquote(cell)


def column_key(cell: str) -> str:
    """What two spellings of a column's name share."""
    return " ".join(_clean(cell).lower().split())


def _quote(value: object) -> str:
    text = "" if value is None else str(value)
    return f"'{text}" if not isinstance(value, Number) and _FORMULA.match(text) else text


def _unquote(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
