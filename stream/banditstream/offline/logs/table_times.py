"""A table's time column as epoch milliseconds."""

from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property

import polars as pl

from banditstream.arrays import Ints
from banditstream.formats.events import EARLIEST_MS
from banditstream.offline.logs.table_file import TableFile

_PARTS = (
    r"(?i)^(?<date>.+?)(?:[T ,]+(?<hour>\d\d?):(?<minute>[0-5]\d)(?::(?<second>[0-5]\d(?:[.,]\d+)?))?"
    r"\s*(?<half>[AP]M)?\s*(?:Z|UTC|GMT)?(?:(?<sign>[-+])(?<zone_hour>\d\d):?(?<zone_minute>\d\d)?)?)?$"
)
_DAY_AND_MONTH = r"^(\d\d?)[-/](\d\d?)[-/]\d{4}"
_DATES = ("%Y-%m-%d", "%d.%m.%Y", "%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_WRITE = "write ISO 8601, such as 2024-01-31 13:05, or epoch milliseconds"


class TableTimes:
    """A time without a zone is UTC."""

    def __init__(self, file: TableFile, name: str) -> None:
        self._file, self._name = file, name

    def read(self, frame: pl.DataFrame) -> Ints:
        """Raises `InputError` for the first time that is missing, unreadable or ambiguous."""
        column = frame[self._name]
        if isinstance(column.dtype, pl.Datetime | pl.Date):
            text, times = column, column.dt.epoch("ms")
        else:
            text = self._file.ids(frame, self._name)
            times = _from_numbers(text)
            for parse in (_from_iso, self._from_parts):  # the quickest first
                if times.null_count() > text.null_count():
                    times = times.fill_null(parse(text))
        for row in (times < EARLIEST_MS).fill_null(True).arg_true()[:1]:
            if text[row] is None:
                cause = "missing"
            elif times[row] is not None:
                cause = f"'{text[row]}', which is before 1973"
            elif self._order is None and text[row : row + 1].str.contains(_DAY_AND_MONTH).item():
                cause = f"{text[row]!r:.40}, which may have the day or the month first: {_WRITE}"
            else:
                cause = f"{text[row]!r:.40}, which is not a known form of time: {_WRITE}"
            raise self._file.refusal(frame, row, f"{self._name} is {cause}")
        return times.to_numpy(writable=True)

    def _from_parts(self, text: pl.Series) -> pl.Series:
        def number(part: str) -> pl.Expr:
            return pl.col(part).str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0)

        parts = text.str.extract_groups(_PARTS).struct.unnest()
        days = {date: self._day_ms(date) for date in parts["date"].drop_nulls().unique()}
        half, hour = pl.col("half").str.to_uppercase(), number("hour")
        hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "PM"))
        east = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
        minutes = 60 * hour + number("minute") - east * (60 * number("zone_hour") + number("zone_minute"))
        clock_ms = (1000 * (60 * minutes + number("second"))).round().cast(pl.Int64)
        day_ms = pl.col("date").replace_strict(days, default=None, return_dtype=pl.Int64)
        return parts.select(pl.when(number("hour") < 24).then(day_ms + clock_ms)).to_series()

    def _day_ms(self, date: str) -> int | None:
        forms = ["%Y%m%d"] * (len(date) == 8) if date.isdecimal() else [*_DATES]
        if date[-5:-4] in ("-", "/") and self._order:
            forms.append(self._order)
        for form in forms:
            with suppress(ValueError):
                day = datetime.strptime(date.replace("/", "-").replace(",", ""), form)
                return 1000 * int(day.replace(tzinfo=UTC).timestamp())
        return None

    @cached_property
    def _order(self) -> str | None:
        """How to read 01/02/2024, if the file has a date that can be read in only one way."""
        for frame in self._file.frames([self._name]):
            pairs = self._file.ids(frame, self._name).str.extract_groups(_DAY_AND_MONTH).struct.unnest()
            for column, form in zip(pairs, ("%d-%m-%Y", "%m-%d-%Y"), strict=True):
                if (column.cast(pl.Int64, strict=False) > 12).any():
                    return form
        return None


def _from_numbers(text: pl.Series) -> pl.Series:
    """From 2001 to 2286, the size of an epoch time tells seconds from milli-, micro- and nanoseconds."""
    number = pl.first().cast(pl.Float64, strict=False)
    readings = (
        pl.when(number.is_between(1e9 * per_s, 1e10 * per_s, "left")).then(number * (1000 / per_s))
        for per_s in (1, 1e3, 1e6, 1e9)
    )
    return text.to_frame("text").select(pl.coalesce(readings).round().cast(pl.Int64)).to_series()


def _from_iso(text: pl.Series) -> pl.Series:
    zoned = text.str.replace(r"(:\d\d:\d\d(?:\.\d+)?)$", "${1}Z").str.replace(" ", "T")
    return zoned.str.to_datetime("%+", time_zone="UTC", strict=False).dt.epoch("ms")
