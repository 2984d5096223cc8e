"""Speculation without a second model: what followed the last few tokens before is likely to follow again."""

import array
from collections.abc import Sequence

_MATCH_LENGTHS = (6, 4, 3)
_MATCH_LENGTHS_WHILE_COPYING = (*_MATCH_LENGTHS, 2)
_MAX_CREDIT = 4
_WIDTH = array.array("i").itemsize


class NgramDrafter:
    """Drafts for one sample. It rests twice as long after each miss, so wrong guesses stay cheap.

    Good drafts earn credit. While that lasts the text is taken for a copy with edits: a shorter match will
    do, and a miss costs no rest.
    """

    def __init__(self, max_drafts: int) -> None:
        self._max_drafts = max_drafts
        # As bytes, so that the search runs in C.
        self._history = bytearray()
        self._num_misses = 0
        self._rest = 0
        self._credit = 0

    def propose(self, token_ids: Sequence[int]) -> list[int]:
        """The tokens that may follow this prompt and output, which extend those of the call before."""
        history = self._history
        history += array.array("i", token_ids[len(history) // _WIDTH :])
        if self._rest:
            self._rest -= 1
            return []
        for length in _MATCH_LENGTHS_WHILE_COPYING if self._credit else _MATCH_LENGTHS:
            suffix = history[-length * _WIDTH :]
            found = history.rfind(suffix, 0, len(history) - _WIDTH)
            while found > 0 and found % _WIDTH:  # a match that straddles tokens
                found = history.rfind(suffix, 0, found + len(suffix) - 1)
            if found >= 0:
                start = found + len(suffix)
                following = array.array("i", history[start : start + self._max_drafts * _WIDTH]).tolist()
                # If the match runs into the end, the text is repeating with that period.
                return (following * self._max_drafts)[: self._max_drafts]
        return []

    def record(self, num_accepted: int) -> None:
        self._credit = min(max(self._credit + num_accepted - 1, 0), _MAX_CREDIT)
        self._num_misses = 0 if num_accepted or self._credit else self._num_misses + 1
        self._rest = min(2**self._num_misses, 64) - 1
