"""Splits a workload file into rows of named cells: CSV, JSON Lines or a JSON array. No row is passed over."""

import csv
import itertools
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

Row = Sequence[tuple[str, Any]]  # column names and values

_DELIMITERS = ",;\t|"
_COMMENT = re.compile(r"#\s|```\w*$")  # or Markdown's fence, but not a spreadsheet's "#N/A"
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)  # a dict would drop the first of two equal keys


class Rows:
    """Titles and comments may come first. `place` is where the latest row, or an error, lies."""

    def __init__(
        self, lines: Iterable[str], field_of: Callable[[str], str | None], required: Iterable[str]
    ) -> None:
        self.place = "line 1"
        self.delimiter: str | None = None
        self._lines = enumerate((line.lstrip("\ufeff") for line in lines), 1)
        self._field_of, self._required = field_of, set(required)

    def __iter__(self) -> Iterator[Row]:
        titles: list[tuple[int, str]] = []
        for number, line in self._lines:
            rest = itertools.chain([(number, line)], self._lines)
            if re.match(r"\s*(\{|\[\s*(\{|$))", line):
                self._check_titles(titles, lambda title: bool(re.search(r'":\s*"?\d.*\}', title)))
                yield from self._json_lines(rest) if line.lstrip()[0] == "{" else self._json_array(rest)
            elif header := self._header(line):
                self._check_titles(titles, lambda title: self._is_request(header, title))
                yield from self._table(header)
            elif not _COMMENT.match(line):
                titles.append((number, line))

    def _check_titles(self, titles: list[tuple[int, str]], is_request: Callable[[str], bool]) -> None:
        for number, title in titles:
            if is_request(title) and not title.startswith("#"):
                self.place = f"line {number}"
                raise ValueError("this looks like a request, but is damaged or stands above the header")

    def _json_lines(self, lines: Iterable[tuple[int, str]]) -> Iterator[Row]:
        for number, line in lines:
            if line.strip() and not _COMMENT.match(line):
                self.place = f"line {number}"
                if line.strip() == "{":
                    raise ValueError("this object spans lines. Give one request on each line, or one array")
                yield _json_row(self._decode(line.strip(), number))

    def _json_array(self, lines: Iterable[tuple[int, str]]) -> Iterator[Row]:
        numbered = list(lines)
        text = "".join("\n" if _COMMENT.match(line) else line for _, line in numbered)
        for number, record in enumerate(self._decode(text, numbered[0][0]), 1):
            self.place = f"record {number}"
            yield _json_row(record)

    def _decode(self, text: str, first_line: int) -> Any:
        try:
            return _DECODER.decode(text)
        except json.JSONDecodeError as error:
            self.place = f"line {first_line + error.lineno - 1}"
            raise ValueError(f"not valid JSON at column {error.colno}: {error.msg}") from None

    def _header(self, line: str) -> list[str] | None:
        """The column names, if the required ones are among them. The other names may hold any punctuation."""
        names = re.findall(f"[^{_DELIMITERS}]+[{_DELIMITERS}]*", line)
        ours = [name for name in names if self._field_of(name) in self._required]
        if len(ours) < len(self._required):
            return None
        self.delimiter = csv.Sniffer().sniff("".join(ours), _DELIMITERS).delimiter
        if not self._required <= set(map(self._field_of, line.split(self.delimiter))):
            return None
        return self._record(line)

    def _table(self, header: list[str]) -> Iterator[Row]:
        csv.field_size_limit(2**31 - 1)  # a column may hold whole prompts
        for number, line in self._lines:
            self.place = f"line {number}"
            if _COMMENT.match(line):
                if not self._field_of(header[0]) and self._is_request(header, line):
                    raise ValueError("is this a comment or a request? Delete it, or quote its first value")
                continue
            cells = self._record(line)
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(f"{len(cells)} values, but the header has {len(header)}")
            if any(cell.strip() for cell in cells) and cells != header:  # joined files repeat the header
                yield list(zip(header, cells, strict=False))

    def _record(self, first_line: str) -> list[str]:
        """The cells of the record that starts here. A quoted cell takes as many lines as it needs."""
        taken = [first_line]

        def lines() -> Iterator[str]:
            yield first_line
            for _, line in self._lines:
                taken.append(line)
                yield line

        cells = self._split(lines())
        if any(line.strip() for line in taken[1:]):
            try:
                self._split([*taken[:-1], taken[-1].rstrip()], strict=True)
            except csv.Error:
                raise ValueError("a quote opens here and is not closed, so it takes in later rows") from None
        return cells

    def _split(self, lines: Iterable[str], strict: bool = False) -> list[str]:
        return next(csv.reader(lines, delimiter=self.delimiter or ",", skipinitialspace=True, strict=strict))

    def _is_request(self, header: list[str], line: str) -> bool:
        cells = zip(header, self._split([line]), strict=False)
        return self._required <= {self._field_of(name) for name, cell in cells if cell.strip().isdecimal()}


def _json_row(record: object) -> Row:
    if not isinstance(record, tuple):
        raise ValueError(f"a request must be a JSON object, got {reprlib.repr(record)}")
    return record
