"""What a decision's events add up to. The order in which they came makes no difference."""

import math

from banditstream.formats.ledger import Account, Deed, Entry

MAX_ENTRIES = 1000  # of one decision


def size(deed: Deed) -> tuple[float, float]:
    """Of the repeats of an event, the largest stands."""
    return abs(deed.worth), deed.worth


class Terms:
    """A slot is *clicked* by its first event that names the impression and falls within the window."""

    def __init__(self, window_ms: int, attribution_ms: int) -> None:
        self.window_ms, self._attribution_ms = window_ms, attribution_ms

    def clicked_ms(self, account: Account, slot: int) -> int | None:
        times = [each.deed.ts for each in account.entries if each.slot == slot and not each.by_user]
        return min(times) if times and min(times) <= account.ts + self.window_ms else None

    def limit_ms(self, account: Account, slot: int) -> int:
        """The latest `ts` of an event that counts, or 0 if none does."""
        clicked_ms = self.clicked_ms(account, slot)
        return (
            0 if clicked_ms is None else max(account.ts + self.window_ms, clicked_ms + self._attribution_ms)
        )

    def rewards(self, account: Account) -> dict[int, float]:
        """Of each slot that was clicked."""
        rewards = {}
        for slot in {each.slot for each in account.entries}:
            if limit_ms := self.limit_ms(account, slot):
                deeds = [
                    each.deed for each in account.entries if each.slot == slot and each.deed.ts <= limit_ms
                ]
                worths = {deed.name: deed.worth for deed in sorted(deeds, key=size)}
                rewards[slot] = math.fsum(worths.values()) + 0.0  # never -0.0
        return rewards

    def enter(self, account: Account, entry: Entry) -> str:
        """Add an event, and give its fate. While the window is open, one that is late may yet count."""
        deed, closed = entry.deed, account.rewards is not None
        repeats = [each for each in account.entries if (each.slot, each.deed.name) == (entry.slot, deed.name)]
        if closed and deed.ts > self.limit_ms(account, entry.slot):
            return "late"
        # One that came by its user may be taken back, so it makes no other needless.
        if not entry.by_user and any(
            not each.by_user and each.deed.ts <= deed.ts and size(each.deed) >= size(deed) for each in repeats
        ):
            return "repeated"
        if len(account.entries) >= MAX_ENTRIES:
            return "refused"
        account.entries.append(entry)
        if deed.ts > self.limit_ms(account, entry.slot):
            return "late"
        return "repeated" if any(size(each.deed) >= size(deed) for each in repeats) else "joined"
