"""How many decisions the whole deployment makes for each one of this process."""

from contextlib import suppress

from banditstream.kafka.ports import Answer, Interrupted, Link

_EVERY_S = 0.25
_MEMORY = 200  # decisions of this process, over which older counts fade
_MOST = 1000.0


class Crowd:
    """Compares the growth of the impressions topic with this process's own count. It never waits."""

    def __init__(self, link: Link) -> None:
        self._link, self._partitions = link, range(link.partition_counts()["impressions"])
        self._answer: Answer[dict[int, int]] | None = None
        self._last: tuple[int, int] | None = None
        self._own_when_asked, self._next_s = 0, 0.0
        self._all = self._own = 1.0

    def estimate(self, own: int, now_s: float) -> float:
        """`own` is the number of decisions that this process has logged so far."""
        answer, self._answer = self._answer, None
        if answer:
            with suppress(Interrupted):  # the last estimate stands
                if (ends := answer(0)) is None:
                    self._answer = answer
                else:
                    self._count(sum(ends.values()), self._own_when_asked)
        elif now_s >= self._next_s:
            self._own_when_asked, self._next_s = own, now_s + _EVERY_S
            self._answer = self._link.ask_offsets("impressions", self._partitions, end=True)
        return min(max(self._all / self._own, 1.0), _MOST)

    def _count(self, total: int, own: int) -> None:
        last, self._last = self._last, (total, own)
        if last and own > last[1]:  # while it decides nothing, the others' traffic says nothing of its share
            kept = _MEMORY / (_MEMORY + own - last[1])
            self._all = self._all * kept + total - last[0]
            self._own = self._own * kept + own - last[1]
