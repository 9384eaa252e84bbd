"""The cells of a table, from a CSV file or a workbook, and CSV files whose cells stay text in a spreadsheet."""

import csv
import datetime
import io
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
MAX_BYTES = 256 * 2**20
# These are compared without spaces, hyphens and underscores. The earliest one that a header has names the video.
_VIDEO_COLUMNS = ("video", "videoid", "filename", "videofile", "videoname", "image", "imageid")
# HyperKvasir's second table describes each file too, which is nothing to condition on.
_FILE_COLUMNS = ("width", "height", "numberofframes", "fps", "length", "kilobytes")
_DELIMITERS = ",;\t|"
# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@]")

Row = tuple[int, dict[str, str]]  # its line number, and its filled cells by column name


def read_rows(path: Path) -> list[Row]:
    """The rows under the first line that has a cell `video`."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES // 2**20} MiB, which is too large for a label table")
    number, header, lines = _from_workbook(path) if path.suffix.lower() in WORKBOOK_SUFFIXES else _from_text(path)
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise ValueError(f"{path}, line {number}: two columns are called {repeated[0]!r}; rename or delete one")
    rows = ((line, {n: cell for n, cell in zip(header, cells, strict=False) if n and cell}) for line, cells in lines)
    # Joined tables repeat the header.
    return [(line, row) for line, row in rows if row and _bare(row.get("video", "")) not in _VIDEO_COLUMNS]


def write_table(rows: Iterable[Sequence[str]], path: Path) -> None:
    # Excel needs the mark to see UTF-8.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows([f"'{cell}" if _FORMULA.match(cell) else cell for cell in row] for row in rows)


def read_table(path: Path) -> list[dict[str, str]]:
    """The rows of a file from `write_table`."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [{name: _unescaped(cell) for name, cell in row.items()} for row in csv.DictReader(file, restval="")]


_Found = tuple[int, list[str], Iterable[tuple[int, list[str]]]]  # the header's line, its names, and the lines below


def _from_text(path: Path) -> _Found:
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text; save the table as 'CSV UTF-8'") from error

    def below(first: int, delimiter: str, columns: int) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
        try:
            for raw_cells in reader:
                cells = [_clean(cell) for cell in raw_cells]
                if any("\n" in cell and delimiter in cell for cell in raw_cells):
                    raise csv.Error("a quotation mark on an earlier line is never closed")
                if any(cells[columns:]):
                    raise csv.Error(
                        f"there are more cells than columns; put quotes round a value that holds {delimiter!r}"
                    )
                yield first + reader.line_num, cells
        except csv.Error as error:
            raise ValueError(f"{path}, line {first + reader.line_num}: {error}") from error

    for number, text in enumerate(lines, start=1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([text[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
            if header := _as_header(cells):
                return number, header, below(number, delimiter, len(header))
    raise _no_header(path)


def _from_workbook(path: Path) -> _Found:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    found: dict[str, _Found] = {}
    try:
        with CalamineWorkbook.from_path(path) as book:
            for name in (sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible):
                sheet = book.get_sheet_by_name(name)
                grid = [list(map(_cell_text, row)) for row in sheet.to_python(skip_empty_area=False)]
                for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
                    for row in grid[top + 1 : bottom + 1] if grid and left == right and left < len(grid[0]) else ():
                        row[left] = grid[top][left]  # a cell that spans rows holds for each of them
                lines = enumerate(grid, start=1)
                if first := next(((line, header) for line, row in lines if (header := _as_header(row))), None):
                    found[name] = *first, lines
    except CalamineError as error:
        raise ValueError(f"cannot read the workbook {path}: {error}") from error
    if len(found) > 1:
        raise ValueError(f"{path} lists videos on several sheets: {', '.join(found)}; put the rows on one sheet")
    if not found:
        raise _no_header(path)
    number, header, below = found.popitem()[1]
    rows = list(below)
    if rows and (
        empty := [name for place, name in enumerate(header) if name and not any(row[place] for _, row in rows)]
    ):
        advice = "if they hold formulas, open the workbook in a spreadsheet and save it"
        warnings.warn(f"these columns of {path} have no values: {', '.join(empty)}; {advice}", stacklevel=2)
    return number, header, rows


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"  # as a spreadsheet shows it
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():.3f}"
    return _clean(str(value).upper() if isinstance(value, bool) else str(value))


def _as_header(cells: Sequence[str]) -> list[str] | None:
    names = [" ".join(_clean(cell).lower().split()) for cell in cells]
    column = next((name for known in _VIDEO_COLUMNS for name in names if _bare(name) == known), None)
    if column is None:
        return None
    unused = _FILE_COLUMNS if _bare(column) == "filename" else ()
    return ["video" if name == column else "" if _bare(name) in unused else name for name in names]


def _no_header(path: Path) -> ValueError:
    return ValueError(f"{path} has no column called 'video'; its header should read like video,patient,finding")


def _bare(name: str) -> str:
    return re.sub(r"[ _-]", "", name.casefold())


def _clean(cell: str) -> str:
    return _unescaped(unicodedata.normalize("NFC", cell).replace("\xa0", " ").strip())


def _unescaped(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
