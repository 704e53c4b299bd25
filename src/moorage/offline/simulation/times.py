"""The times in a list of jobs. What a number means may show only in its whole column."""

import math
import re
from collections import defaultdict
from datetime import UTC, datetime

from moorage.objects.duration import parse_duration
from moorage.offline.simulation.sheet import Row, Sheet

MAX_SECONDS = 10**10

_DAY = 86400
_LENGTHS = ("duration", "limit")
_CLOCK = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,6}):([0-5]?[0-9]):([0-5]?[0-9])")
_DATES_AS_NUMBERS = {
    "a spreadsheet's day number": (32_874, 55_153),  # from 1990 to 2050
    "a date without dashes": (19_900_101, 20_501_231),
}


class Times:
    def __init__(self, sheet: Sheet) -> None:
        self._columns = sheet.columns
        self._start = "arrival" if "arrival" in sheet.columns else "creation_time"
        self._end = "duration" if "duration" in sheet.columns else "deletion_time"
        self._first_moment: tuple[str, Row] | None = None
        self._first_rows: dict[str, Row] = {}
        self._bare: dict[str, list[float]] = defaultdict(list)
        """By column, the numbers that have no unit."""
        self._with_units: set[str] = set()

    def read(self, row: Row) -> tuple[float, float]:
        """The row's arrival and duration, in seconds."""
        for column in (self._start, self._end):
            if column in self._columns and not row.text(column):
                raise row.error(column, "is empty")
        arrival = self._seconds(row, self._start)
        if self._end == "duration":
            return arrival, self._seconds(row, "duration")
        started = self._seconds(row, "scheduled_time") or arrival
        if (ended := self._seconds(row, self._end)) < started:
            raise row.error(self._end, "is before the pod's start")
        return arrival, ended - started

    def limit(self, row: Row) -> float:
        """In whole seconds, as a pod's deadline is. As in Slurm, 0 and UNLIMITED are none."""
        if row.text("limit").lower() in ("unlimited", "infinite"):
            return math.inf
        return math.ceil(self._seconds(row, "limit")) or math.inf

    def check(self) -> None:
        """Once all rows are read, refuse a column of numbers that may well not be seconds."""
        for column, numbers in self._bare.items():
            if column not in self._with_units and (form := _other_meaning(column, numbers)):
                row = self._first_rows[column]
                like = "1h30m" if column in _LENGTHS else "2025-03-01 09:30:00"
                raise row.error(
                    column,
                    f"{row.text(column)!r} looks like {form}; write the column like {like}, "
                    "or put an s after this number if all are seconds",
                )

    def _seconds(self, row: Row, column: str) -> float:
        """Seconds, `1h30m`, `1:30:00`, Slurm's `2-01:30:00`, or for a moment an ISO date."""
        text, form = row.text(column), "a number of seconds"
        if not text:
            return 0.0
        if re.search(r"[:hmsT]|[0-9]-", text):
            self._with_units.add(column)
            try:
                seconds, form = _parse(text, is_moment=column not in _LENGTHS)
            except (ValueError, OverflowError):
                like = "90, 1h30m or 1:30:00" if column in _LENGTHS else "90 or 2025-03-01 09:30:00"
                problem = f"{text[:40]!r} is not a time; write one like {like}"
                raise row.error(column, problem) from None
        else:
            self._first_rows.setdefault(column, row)
            self._bare[column].append(exact := float(row.number(column) or 0))
            seconds = round(exact, 3)
        if not 0 <= seconds <= MAX_SECONDS:
            raise row.error(column, f"{text!r} is out of range; the limit is {MAX_SECONDS:,} s")
        if column not in _LENGTHS:
            first_form, first = self._first_moment = self._first_moment or (form, row)
            if form != first_form:
                problem = f"{text!r} is {form}, but line {first.line} has {first_form}"
                raise row.error(column, f"{problem}; write all in one way")
        return seconds


def _parse(text: str, is_moment: bool) -> tuple[float, str]:
    """The seconds, and what they count from, in words."""
    if clock := _CLOCK.fullmatch(text):
        parts = zip(clock.groups("0"), (_DAY, 3600, 60, 1), strict=True)
        return sum(int(part) * unit for part, unit in parts), "a number of seconds"
    if is_moment and "-" in text[1:]:
        moment = datetime.fromisoformat(text)
        form = "a date with a time zone" if moment.tzinfo else "a date without a time zone"
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), form
    return parse_duration(text.replace(" ", "")), "a number of seconds"


def _other_meaning(column: str, numbers: list[float]) -> str:
    least, most = min(numbers), max(numbers)
    if column not in _LENGTHS:
        for form, (first, last) in _DATES_AS_NUMBERS.items():
            if first <= least and most <= last:
                return form
    # An hour is 0.0416666667 to a spreadsheet: many decimals, which make whole seconds.
    whole_seconds = all(abs(each * _DAY - round(each * _DAY)) < 0.05 for each in numbers)
    if most < 1000 and whole_seconds and any(round(each, 5) != each for each in numbers):
        return "a spreadsheet's fraction of a day"
    return ""
