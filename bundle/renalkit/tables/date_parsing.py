"""Parsing of user-written and spreadsheet dates. The day and month order is inferred per column."""

import datetime
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Literal

from renalkit.utils.errors import InputError

DateOrder = Literal["day", "month", "year"]  # The first field of a date.
DATE_ORDERS: tuple[DateOrder, ...] = ("day", "month", "year")
MONTH_ABBREVIATIONS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
TIME_OF_DAY_PATTERN = re.compile(r"[T\s,]+\d\d?:\d\d.*")
SERIAL_DATE_EPOCH = datetime.date(1899, 12, 30)  # A cell that loses its date format shows the days since this date.
SERIAL_DAY_RANGE = range(29_000, 74_000)  # Heuristic.


def parse_date(text: object, orders: Collection[DateOrder] = DATE_ORDERS) -> datetime.date:
    """Parse `text` as a date, given the field `orders` that its column allows. Raise InputError if ambiguous."""
    dates_by_order = {order: date for order, date in _parse_date_candidates(str(text)).items() if order in orders}
    if not dates_by_order:
        raise InputError(f"The date {text!r} is not understood. Write it as year-month-day, as in 2026-03-31.")
    # Dot-separated dates are day-first, unless the column excludes that order.
    if "day" in dates_by_order and "." in str(text)[:6]:
        return dates_by_order["day"]
    parsed_date, *alternatives = dict.fromkeys(dates_by_order.values())
    if alternatives:
        raise InputError(f"The date {text!r} could be {parsed_date} or {alternatives[0]}. Write it as year-month-day.")
    return parsed_date


def infer_date_orders(cells: Iterable[str]) -> Collection[DateOrder]:
    """Return the field orders that can parse every date in `cells`, or all orders if the cells conflict."""
    return set(DATE_ORDERS).intersection(*filter(None, map(_parse_date_candidates, cells))) or DATE_ORDERS


def _parse_date_candidates(text: str) -> dict[DateOrder, datetime.date]:
    """Return the date that `text` denotes under each field order that can parse it."""
    text = TIME_OF_DAY_PATTERN.sub("", text.strip()).lower()
    if re.fullmatch(r"\d{5}([.,]\d+)?", text) and int(text[:5]) in SERIAL_DAY_RANGE:
        return dict.fromkeys(DATE_ORDERS, SERIAL_DATE_EPOCH + datetime.timedelta(int(text[:5])))
    numbers = [text[:4], text[4:6], text[6:]] if re.fullmatch(r"\d{8}", text) else re.findall(r"\d+", text)
    words = [word for word in re.findall(r"[^\W\d]+", text) if word not in ("st", "nd", "rd", "th")]
    month_numbers = [str(MONTH_ABBREVIATIONS.index(word[:3]) + 1) for word in words if word[:3] in MONTH_ABBREVIATIONS]
    if len(month_numbers) != len(words) or len(month_numbers) > 1 or len(month_numbers + numbers) != 3:
        return {}
    if len(numbers[0]) == 4:
        fields_by_order = dict.fromkeys(DATE_ORDERS, (numbers[0], *month_numbers, *numbers[1:]))
    elif month_numbers:
        fields_by_order = dict.fromkeys(DATE_ORDERS, (numbers[1], month_numbers[0], numbers[0]))
    else:
        first, second, third = numbers
        fields_by_order = {"day": (third, second, first), "month": (third, first, second)}
        if re.fullmatch(r"\d\d-\d\d-\d\d", text):
            fields_by_order["year"] = (first, second, third)
    dates_by_order = {}
    for order, (year, month, day) in fields_by_order.items():
        with suppress(ValueError):
            date_format = "%Y %m %d" if len(year) == 4 else "%y %m %d"
            dates_by_order[order] = datetime.datetime.strptime(f"{year} {month} {day}", date_format).date()
    return dates_by_order
