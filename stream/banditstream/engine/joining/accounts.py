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
        first = end_ms = account.ts + self.window_ms + 1
        for each in account.entries:
            if each.slot == slot and not each.by_user and each.deed.ts < first:
                first = each.deed.ts
        return first if first < end_ms else None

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
                deeds: dict[int, Deed] = {}
                for each in account.entries:
                    if each.slot == slot and (deed := each.deed).ts <= limit_ms:
                        known = deeds.get(deed.name)
                        deeds[deed.name] = max(known, deed, key=size) if known else deed
                rewards[slot] = math.fsum([deed.worth for deed in deeds.values()]) + 0.0  # never -0.0
        return rewards

    def enter(self, account: Account, entry: Entry) -> str:
        """Add an event, and give its fate. While the window is open, one that is late may yet count."""
        deed, slot = entry.deed, entry.slot
        clicks = not entry.by_user and deed.ts <= account.ts + self.window_ms
        late = not clicks and deed.ts > self.limit_ms(account, slot)
        # When the window has closed, only the slots that were clicked by then take events.
        if account.rewards is not None and (late or (clicks and not self.limit_ms(account, slot))):
            return "late"
        larger = [
            each
            for each in account.entries
            if each.deed.name == deed.name and each.slot == slot and size(each.deed) >= size(deed)
        ]
        # One that came by its user may be taken back, so it makes no other needless.
        if (
            larger
            and not entry.by_user
            and any(not each.by_user and each.deed.ts <= deed.ts for each in larger)
        ):
            return "repeated"
        if len(account.entries) >= MAX_ENTRIES:
            return "refused"
        account.entries.append(entry)
        return "late" if late else "repeated" if larger else "joined"
