"""Tables as CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from moorage.objects.outputs import OutputKind

# Where spreadsheets split at semicolons or tabs, what follows one begins a cell too.
_FORMULA = re.compile(r"(?:^|(?<=[;\t]))(?=[ \"]*[-+=@])")
_NEGATIVE = re.compile(r"-[0-9]+")


@dataclass(frozen=True)
class CsvOutput:
    """A file that is known by its header."""

    flag: str
    name: str
    header: str

    @property
    def kind(self) -> OutputKind:
        return OutputKind(self.flag, self.name, rb"\A%s\r?\n" % self.header.encode())

    def write(self, path: Path, rows: Iterable[Sequence[str]]) -> None:
        text = as_csv([self.header.split(","), *rows])
        with self.kind.open(path) as stream:
            stream.write(text.encode())


def as_csv(rows: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    return text.getvalue()


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running the cell as a formula."""
    return cell if _NEGATIVE.fullmatch(cell) else _FORMULA.sub("'", cell)
