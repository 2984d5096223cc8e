"""Reads a recorded workload for `pagejax simulate`: CSV, JSON Lines or a JSON array."""

import csv
import dataclasses
import datetime
import functools
import itertools
import math
import re
import reprlib

from pagejax.runtime.cli.files import name_of, open_text
from pagejax.runtime.cli.simulate.rows import Row, Rows
from pagejax.scheduler.simulation.workload import Arrival

TIME_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
# Each field's column names, compared without case and punctuation. They cover Azure, Mooncake and BurstGPT.
_COLUMNS = {
    "time": "arrival_time arrival_time_s arrived_at timestamp timestamp_s timestamp_ms time",
    "prompt_tokens": "prompt_tokens input_tokens input_length input_len ContextTokens Request_tokens",
    "output_tokens": (
        "output_tokens completion_tokens output_length output_len GeneratedTokens Response_tokens"
    ),
    "priority": "priority",
    "deadline": "deadline",
    "dp_rank": "dp_rank",
    "dp_relax": "dp_relax",
    "blocks": "hash_ids",
    "tenant": "tenant tenant_id",
    "adapter": "adapter lora_name",
}
# The unit of a numeric time: by the time column's name, else by the prompt column that marks a public format.
_UNITS = {"arrivaltime": "s", "arrivaltimes": "s", "arrivedat": "s", "timestamps": "s", "timestampms": "ms"}
_UNITS |= {"inputlength": "ms", "requesttokens": "s"}
_GROUPED = r"[1-9]\d{0,2}([,'\s]\d{3})+"  # with thousands separators
_LARGEST = 1e30  # leaves room to count in microseconds
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_REQUIRED = ("prompt_tokens", "output_tokens")


@functools.lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


_FIELDS = {_plain(name): field for field, names in _COLUMNS.items() for name in names.split()}


def read_workload(
    path: str, *, limit: int | None = None, time_unit: str | None = None, hash_block_size: int = 512
) -> tuple[list[Arrival], list[str]]:
    """The first `limit` requests, with times counted from the earliest, and notes on what was left out."""
    # Only numbers and ASCII names matter, so stray bytes in other columns are no reason to stop.
    with open_text(path, errors="replace") as file:
        lines = (line.replace("\N{MINUS SIGN}", "-") for line in file)
        rows = Rows(lines, lambda name: _FIELDS.get(_plain(name)), _REQUIRED)
        reader = _Reader(rows, time_unit, hash_block_size)
        try:
            arrivals = list(map(reader.arrival, itertools.islice(rows, limit)))
        except (ValueError, csv.Error, RecursionError) as error:
            raise ValueError(f"{name_of(path)}, {rows.place}: {error}") from None
    if not arrivals:
        raise ValueError(
            f"{name_of(path)} has no requests. It needs a CSV header or JSON keys such as arrival_time, "
            "prompt_tokens and output_tokens; docs/simulator.md lists the names."
        )
    start = min(arrival.time for arrival in arrivals)
    return [dataclasses.replace(arrival, time=arrival.time - start) for arrival in arrivals], reader.notes()


class _Reader:
    def __init__(self, rows: Rows, time_unit: str | None, block_size: int) -> None:
        self._rows = rows
        self._time_unit = time_unit
        self._block_size = block_size
        self._time_kind: str | None = None
        self._ignored: dict[str, None] = {}
        self._block_ids: dict[str, int] = {}

    def notes(self) -> list[str]:
        notes = [f"Ignored columns: {', '.join(self._ignored)}."] if self._ignored else []
        return notes + ["No time column: all requests arrive at once."] * (self._time_kind == "no time")

    def arrival(self, row: Row) -> Arrival:
        cells: dict[str, tuple[str, str]] = {}
        for name, value in row:
            field, text = _FIELDS.get(_plain(name)), "" if value is None else str(value).strip()
            if field in cells and cells[field] != (name.strip(), text):
                raise ValueError(f"{cells[field][0]} and {name} mean the same: keep one of them")
            if text and field:
                cells[field] = (name.strip(), text)
            elif text:
                self._ignored[name.strip()] = None
        for field in _REQUIRED:
            if field not in cells:
                raise ValueError(
                    f"no value for {field}, which may be called {_COLUMNS[field].replace(' ', ', ')}"
                )
        return Arrival(
            time=self._time(cells),
            prompt_tokens=_integer(*cells["prompt_tokens"], minimum=0),
            output_tokens=_integer(*cells["output_tokens"], minimum=0),
            priority=_integer(*cells["priority"]) if "priority" in cells else 0,
            deadline=self._number(*cells["deadline"]) if "deadline" in cells else None,
            dp_rank=_integer(*cells["dp_rank"], minimum=0) if "dp_rank" in cells else None,
            dp_relax=_boolean(*cells["dp_relax"]) if "dp_relax" in cells else True,
            blocks=self._blocks(cells["blocks"][1]) if "blocks" in cells else (),
            block_size=self._block_size,
            tenant=cells["tenant"][1] if "tenant" in cells else None,
            adapter=cells["adapter"][1] if "adapter" in cells else None,
        )

    def _time(self, cells: dict[str, tuple[str, str]]) -> float:
        name, text = cells.get("time", ("", ""))
        if not text:
            kind, seconds = "no time", 0.0
        elif re.search(r"\d[-/:]\d", text):
            kind, seconds = _date(name, text)
        else:
            number = self._number(name, text)
            unit = (
                self._time_unit or _UNITS.get(_plain(name)) or _UNITS.get(_plain(cells["prompt_tokens"][0]))
            )
            if unit is None:
                raise ValueError(
                    f"{name} is {text}, but in which unit? Say --time_unit={'|'.join(TIME_UNITS)}"
                )
            kind, seconds = "a number as its time", number * TIME_UNITS[unit]
        if self._time_kind not in (None, kind):
            raise ValueError(f"this request has {kind}, but the first has {self._time_kind}")
        self._time_kind = kind
        return seconds

    def _number(self, name: str, text: str) -> float:
        plain = text.replace(",", ".") if self._rows.delimiter == ";" else text
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", plain):
            raise ValueError(
                f"{name} is {text}: is that {text.replace(',', '')} or {text.replace(',', '.')}?"
            )
        if re.fullmatch(_GROUPED + r"(\.\d+)?", plain):
            plain = re.sub(r"[^\d.]", "", plain)
        number = _float(plain)
        if not abs(number) < _LARGEST:
            raise _bad(name, text, "a number such as 1234.5")
        return number

    def _blocks(self, text: str) -> tuple[int, ...]:
        """Renumbers the ids, which may be huge numbers or digests."""
        ids = self._block_ids
        return tuple(ids.setdefault(name, len(ids)) for name in re.findall(r"[\w.+/=-]+", text))


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _integer(name: str, text: str, minimum: int | None = None) -> int:
    number = _float(re.sub(r"\D", "", text) if re.fullmatch(_GROUPED, text) else text)
    # "2.000" is two in some countries and two thousand in others.
    if not number.is_integer() or re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise _bad(name, text, "a whole number such as 2000")
    if minimum is not None and number < minimum:
        raise _bad(name, text, f"at least {minimum}")
    return int(number)


def _boolean(name: str, text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise _bad(name, text, "true or false")
    return _BOOLEANS[text.lower()]


def _date(name: str, text: str) -> tuple[str, float]:
    try:
        moment = datetime.datetime.fromisoformat(text.replace("/", "-"))
    except ValueError:
        raise _bad(name, text, "a number or an ISO date such as 2024-05-10 18:17:03.25") from None
    if moment.tzinfo:
        return "a date with a time zone", moment.timestamp()
    return "a date without a time zone", moment.replace(tzinfo=datetime.UTC).timestamp()


def _bad(name: str, text: str, expected: str) -> ValueError:
    return ValueError(f"{name} must be {expected}, got {reprlib.repr(text)}")
