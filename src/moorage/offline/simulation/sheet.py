"""CSV as spreadsheets save it: any delimiter, order of columns, letter case or number format."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from functools import cached_property
from itertools import islice

from moorage.objects.errors import InputError
from moorage.objects.text import decode_sheet

_DELIMITERS = ",;\t|"
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")
_HEADER_WITHIN_ROWS = 50
_NO_VALUE = frozenset(("-", "na", "n/a", "#n/a", "nan", "null", "none"))
_AMOUNT = re.compile(r"[0-9][0-9.,]* ?(?:m|[KMGT]i?B?)?")
_PLAIN = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_SPACED_GROUPS = re.compile(r"(?<=[0-9])[ \u00a0\u202f'\u2019_](?=[0-9]{3}\b)")
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_WRITTEN_WITH = {
    mark: re.compile(
        rf"\+?([0-9]*|[1-9][0-9]{{0,2}}(\{group}[0-9]{{3}})+)(\{mark}[0-9]*)?([eE][+-]?[0-9]+)?"
    )
    for mark, group in (".,", ",.")
}
_MAX_NUMBER_LENGTH = 40
_END = "\n\x1a"  # a cell that takes this in has swallowed the rest of the file


class Row:
    """Cells are asked for by the names that the reader gave the columns."""

    def __init__(self, sheet: "Sheet", line: int, cells: list[str]) -> None:
        self._sheet = sheet
        self.line = line
        self.cells = cells

    def text(self, column: str) -> str:
        """Empty if the sheet has no such column."""
        index = self._sheet.columns.get(column)
        text = "" if index is None else self.cells[index]
        if "\n" in text or "\r" in text:
            raise self.error(column, "has a line break; is a quote left open?")
        return text

    def says_no_value(self, column: str) -> bool:
        """Whether the cell is like `n/a`, which may mean none, unknown, or a name."""
        return self.text(column).lower() in _NO_VALUE

    def number(self, column: str, *, whole: bool = False) -> Decimal | None:
        """None for an empty cell. The number is not negative."""
        text = self.text(column)
        if not text:
            return None
        try:
            number = self._sheet.read_number(text, whole)
        except ValueError as error:
            raise self.error(column, str(error)) from None
        if whole and number != number.to_integral_value():
            raise self.error(column, f"{text!r} is not a whole number")
        return number

    def error(self, column: str, problem: str) -> InputError:
        sheet, index = self._sheet, self._sheet.columns[column]
        where = f"line {self.line}, column {index + 1} ({sheet.header[index]})"
        return InputError(f"{sheet.source}: {where}: {problem}")


class Sheet:
    """`names` maps each heading that the reader knows, in lower case, to what it calls that column.

    The header is the early row that has the most of them. Rows above it are titles. `texts` are
    the columns that hold no numbers, so that `v1.2` or `1.2` there tells nothing of decimal marks.
    """

    def __init__(
        self, data: bytes, source: str, names: Mapping[str, str], texts: Collection[str]
    ) -> None:
        self.source = source
        self._numeric = {*names.values()} - {*texts}
        if data.startswith(_ARCHIVES):
            raise InputError(f"{source}: is a workbook or an archive; save it as plain CSV")
        self._text = decode_sheet(data, source)
        self._delimiter, self.line, self.header = self._find_header(names)
        self.columns: dict[str, int] = {}
        self.others: dict[str, int] = {}
        """The columns with headings that the reader does not know."""
        for index, heading in enumerate(self.header):
            name = names.get(spelling(heading))
            group = self.others if name is None else self.columns
            if heading and (first := group.setdefault(name or heading, index)) != index:
                raise InputError(
                    f"{source}: line {self.line}, column {index + 1} ({heading}): "
                    f"says the same as column {first + 1} ({self.header[first]}); keep one"
                )

    def require(self, *alternatives: str) -> None:
        if not self.columns.keys() & alternatives:
            raise InputError(
                f"{self.source}: line {self.line}: there is no column {' or '.join(alternatives)}; "
                f"the header has {', '.join(filter(None, self.header))[:300]}"
            )

    def rows(self) -> Iterator[Row]:
        width = max(index for index, heading in enumerate(self.header) if heading) + 1
        needed = max(self.columns.values()) + 1
        for line, cells in self._records(self._delimiter):
            if line <= self.line or cells == self.header:
                continue
            if cells[0].startswith("#") and not cells[0][1:2].isdigit():  # `#101` is a name
                if sum(bool(_AMOUNT.fullmatch(cell)) for cell in cells[1:]) < 2:
                    continue
                raise InputError(
                    f"{self.source}: line {line}, column 1: {cells[0][:40]!r} could be a value or "
                    "a row that is commented out; remove the # or the row"
                )
            if any(cells[width:]):
                raise InputError(
                    f"{self.source}: line {line}, column {width + 1}: has no heading; "
                    f"put quotes round any cell that holds {self._delimiter!r}"
                )
            row = Row(self, line, cells + [""] * (width - len(cells)))
            # Spreadsheets drop empty cells at the end of a row, but never half of it.
            if len(cells) < min(needed, 3):
                column = min(self.columns, key=lambda c: (self.columns[c] - len(cells)) % needed)
                raise row.error(column, "the row ends before this column")
            yield row

    def has_more_rows_than(self, most: int) -> bool:
        if max(self._text.count("\n"), self._text.count("\r")) <= most:
            return False
        return next(islice(self.rows(), most + 1, None), None) is not None  # one may be of totals

    def read_number(self, text: str, whole: bool) -> Decimal:
        if len(text) <= _MAX_NUMBER_LENGTH:
            plain = self._without_separators(text, whole) if not text.isdigit() else text
            if _PLAIN.fullmatch(plain):
                return Decimal(plain)
        problem = "cannot be negative" if re.fullmatch(r"-[0-9.,]+", text) else "is not a number"
        raise ValueError(f"{text[:_MAX_NUMBER_LENGTH]!r} {problem}")

    def _without_separators(self, text: str, whole: bool) -> str:
        text = _SPACED_GROUPS.sub("", text)
        marks = _decimal_marks(text)
        if _AMBIGUOUS.fullmatch(text):
            marks = list(self._marks_in_use)
            # A file with commas between cells is taken to have decimal points. A decimal comma in
            # quotes is common enough, though, to doubt `"1,500"` where a fraction would make sense.
            if not marks and self._delimiter == "," and (whole or "." in text):
                marks = ["."]
            if len(marks) != 1:
                raise ValueError(
                    f"{text!r} could be {text[:-4]}{text[-3:]} or about {text[:-4]}; "
                    "save the file without thousands separators, or add a decimal"
                )
        for mark in marks:
            return text.replace("," if mark == "." else ".", "").replace(",", ".")
        return text

    @cached_property
    def _marks_in_use(self) -> Collection[str]:
        """The decimal marks of the numbers that can be read in only one way."""
        found = set()
        for row in self.rows():
            for cell in (row.cells[self.columns[name]] for name in self._numeric & {*self.columns}):
                if len(cell) <= _MAX_NUMBER_LENGTH and len(marks := _decimal_marks(cell)) == 1:
                    found.update(marks)
        return found

    def _find_header(self, names: Mapping[str, str]) -> tuple[str, int, list[str]]:
        best: tuple[int, str, int, list[str]] = 0, "", 0, []
        for delimiter in _DELIMITERS:
            try:
                for line, cells in islice(self._records(delimiter), _HEADER_WITHIN_ROWS):
                    known = len({names.get(spelling(cell)) for cell in cells} - {None})
                    if known > best[0]:
                        best = known, delimiter, line, cells
            except InputError:
                continue  # it is reported if this turns out to be the delimiter
        if not best[0]:
            raise InputError(
                f"{self.source}: line 1, column 1: found no header; "
                f"it needs a row with names such as {', '.join(islice(names, 4))}"
            )
        return best[1:]

    def _records(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        stream = io.StringIO(self._text + _END, newline="")
        reader, line = csv.reader(stream, delimiter=delimiter, skipinitialspace=True), 1
        try:
            for cells in reader:
                if cells and cells[-1].endswith(_END):
                    where = f"line {line}, column {len(cells)}"
                    raise InputError(f"{self.source}: {where}: a quote is left open")
                cells = [cell.strip().strip("\u200b\ufeff\x1a") for cell in cells]
                if any(cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self.source}: line {line}: {error}; is a quote left open?"
            ) from None


def spelling(heading: str) -> str:
    """`CPU milli`, `cpuMilli` and `cpu_milli` are one heading."""
    return re.sub(r"[\s_\-()\[\]#]", "", heading.lower())


def _decimal_marks(text: str) -> list[str]:
    return [mark for mark, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(text)]
