"""How long steps and a draft model's passes take, by their size. It reads no clock."""

import bisect
import collections


class Times:
    """Seconds by size: a quantile of the last ones or a lower latest, and a line for the sizes between."""

    def __init__(self, memory: int, share: float) -> None:
        self._memory, self._share = memory, share
        self.typical: dict[int, float] = {}
        self._recent: dict[int, collections.deque[float]] = {}
        self._fresh: set[int] = set()

    def add(self, size: int, seconds: float) -> None:
        recent = self._recent.setdefault(size, collections.deque(maxlen=self._memory))
        recent.append(seconds)
        quantile = sorted(recent)[int(self._share * (len(recent) - 1))]
        self.typical[size] = min(quantile, seconds)  # a busy machine only ever adds time
        self._fresh.add(size)

    def forget_stale(self) -> None:
        """Those not added to since the last call, so that a size which once seemed slow gets another try."""
        for size in self.typical.keys() - self._fresh:
            del self.typical[size], self._recent[size]
        self._fresh = set()

    def at(self, size: int, floor: tuple[int, float] = (0, 0.0)) -> float:
        """`floor` is a size and a time that come before all others."""
        if size in self.typical:
            return max(self.typical[size], floor[1])
        points = [floor, *sorted(point for point in self.typical.items() if point[0] > floor[0])]
        if len(points) == 1:  # at worst, the time grows as the size does
            return floor[1] * size / max(floor[0], 1)
        above = bisect.bisect(points, (size, 0.0), 1)
        first = points[1] if not floor[0] and len(points) > 2 else floor
        (x0, y0), (x1, y1) = points[above - 1 : above + 1] if above < len(points) else (first, points[-1])
        return max(y0 + max(y1 - y0, 0.0) * (size - x0) / (x1 - x0), floor[1])


class Timings:
    def __init__(self, memory: int, share: float) -> None:
        self.plain, self.mixed, self.passes = Times(memory, share), Times(memory, share), Times(memory, share)
        self.rounds = Times(memory, share)  # the mixed steps with drafts, which may run another program

    def add_step(self, size: int, decode_only: bool, seconds: float, has_drafts: bool) -> None:
        (self.plain if decode_only else self.mixed).add(size, seconds)
        if has_drafts:
            self.rounds.add(size, seconds)

    def add_pass(self, num_tokens: int, seconds: float) -> None:
        self.passes.add(_power_of_two(num_tokens), seconds)

    def forget_stale(self) -> None:
        self.mixed.forget_stale()
        self.rounds.forget_stale()

    def verifying(self, size: int, floor: tuple[int, float]) -> float:
        return (self.rounds if size in self.rounds.typical else self.mixed).at(size, floor)

    def one_pass(self, num_tokens: int) -> float:
        return self.passes.at(_power_of_two(num_tokens))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
