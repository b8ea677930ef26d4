"""One shard's clicked slots under `[rewards]`, and the users whose events it passes on.

All of its state is in a `Ledger`, whose changes commit with the shard's checkpoint.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from math import isnan
from typing import NamedTuple

import msgspec
import numpy as np

from banditstream.arrays import Ints
from banditstream.engine.decisions import DECIDED, EXCLUDING, FLAGS, HIDDEN, SEQ, TS, Decisions
from banditstream.engine.joining import shoppers
from banditstream.engine.joining.accounts import Terms
from banditstream.engine.joining.ledger import Ledger
from banditstream.engine.joining.tides import Tides
from banditstream.formats import ledger
from banditstream.formats.decisions import Decision, part_of_decision
from banditstream.formats.ledger import (
    ACCOUNT,
    ERASURE,
    OUTCOME,
    SEAL,
    SHOPPER,
    Account,
    Deed,
    Entry,
    Erasure,
    Place,
    Seal,
    Shopper,
    Touch,
    decode_account,
    decode_erasure,
    decode_shopper,
)
from banditstream.formats.relay import Credit, Note, Tide, Touched, in_runs
from banditstream.settings import Settings

_FORGET_LIMIT = 5000  # at one tick
_NEVER = 2**62
_decode_slots = msgspec.json.Decoder(part_of_decision("arms", "slot_ids")).decode


class Revision(NamedTuple):
    """A change of a closed window's rewards, which are HIDDEN for a slot that was not shown."""

    shard: int
    id: str
    outcome: bytes
    number: int
    before: list[float]
    after: list[float]


class Attribution:
    """The caller takes `notes` for the relay, with their shards, and `revisions`, before each `changes`."""

    def __init__(self, shard: int, shards: int, settings: Settings) -> None:
        self.serial = 0  # of the latest seal
        self.final_ms = 0  # windows decided before this take no more events
        self.notes: list[tuple[int, Note]] = []
        self.ledger = Ledger({})
        self._shard, self._shards, self._on = shard, shards, bool(settings.rewards.events)
        self._terms = Terms(settings.join.window_ms, settings.rewards.attribution_ms)
        self._span_ms = settings.join.open_ms + settings.rewards.attribution_ms
        self._tides = Tides(shard, shards, self._span_ms)
        self._open: set[int] = set()  # the windows that have accounts
        self._closed: dict[str, int] = {}  # the latest closed account of each id
        self._revised: dict[int, None] = {}
        self._unsealed = False

    def restore(self, values: dict[bytes, bytes], seal: Seal | None, open_runs: Ints, tail: int) -> None:
        """After a loss, accounts that do not agree with the windows are dropped."""
        self.ledger, self._unsealed = Ledger(values), True
        if seal:
            self.serial, self.final_ms = seal.serial, seal.final_ms
            self._tides.heard = seal.tides if len(seal.tides) == self._shards else self._tides.heard
        seqs = sorted({int.from_bytes(key[1:]) for key in values if key[:1] in (ACCOUNT, OUTCOME)})
        for seq, is_open in zip(seqs, in_runs(open_runs, np.array(seqs, np.int64)).tolist(), strict=True):
            account = self._account(seq)
            if account and account.rewards is None and is_open:
                self._open.add(seq)
            elif account and account.rewards and not is_open and seq < tail and _key(OUTCOME, seq) in values:
                self._file(seq, account)
            else:
                self._drop(seq, account)
        for key in [key for key in values if key[:1] == SHOPPER]:
            self.ledger.date(key, shoppers.latest_ms(decode_shopper(values[key])))
        for key in [key for key in values if key[:1] == ERASURE]:
            self.ledger.date(key, decode_erasure(values[key]).until_ms)

    # Events that name their impression

    def prefers_closed(self, name: str, deed: Deed, table: Decisions, row: int) -> bool:
        """Whether an event is for an earlier window of this id, being too late to click the open one."""
        late = deed.ts > table.numbers.item(row, TS) + self._terms.window_ms
        return late and name in self._closed and table.numbers.item(row, SEQ) not in self._open

    def credit_open(self, name: str, deed: Deed, table: Decisions, row: int, slot: int, arm: str) -> str:
        """Returns the event's fate, as do the next two."""
        if (account := self._account(seq := table.numbers.item(row, SEQ))) is None:
            numbers, (users, starts) = table.numbers, table.users
            user = msgspec.json.decode(users.data[starts[row] : starts[row + 1]])
            digest = ledger.user_digest(user) if user else b""
            account = Account(numbers.item(row, DECIDED), name, digest, numbers.item(row, TS), [])
            self._open.add(seq)
        return self._credit(seq, account, Entry(slot, deed, by_user=False), arm)

    def credit_closed(self, name: str, deed: Deed, slot_of: Callable[[Decision], int | str]) -> str | None:
        """None if no clicked window had this id. `slot_of` gives a fate where it finds no slot."""
        if (seq := self._closed.get(name)) is None or (account := self._account(seq)) is None:
            return None
        outcome = _decode_slots(self._outcome(seq))
        if isinstance(slot := slot_of(outcome), str):
            return slot
        return self._credit(seq, account, Entry(slot, deed, by_user=False), outcome.arms[slot])

    def _credit(self, seq: int, account: Account, entry: Entry, arm: str) -> str:
        clicked_ms = self._terms.clicked_ms(account, entry.slot)
        fate = self._enter(seq, account, entry)
        now_clicked_ms = self._terms.clicked_ms(account, entry.slot)
        if account.user and now_clicked_ms and now_clicked_ms != clicked_ms:
            key = ledger.shopper_key(account.user, arm)
            touch = Touch(Place(self._shard, seq, entry.slot), now_clicked_ms, account.decided_ms)
            self.notes.append((ledger.shopper_home(key, self._shards), Touched(key, touch)))
        return fate

    def _enter(self, seq: int, account: Account, entry: Entry) -> str:
        if account.rewards is not None and account.decided_ms < self.final_ms:
            return "late"
        known, fate = len(account.entries), self._terms.enter(account, entry)
        if len(account.entries) > known:
            self._save(seq, account)
        return fate

    # Events that name a user and an arm

    def credit_user(self, key: bytes, deed: Deed, arrived_ms: int, counts: Counter[str]) -> None:
        shopper = self._shopper(key, arrived_ms, counts)
        fate, credits = shoppers.add(shopper, deed, arrived_ms)
        counts[f"clicks_{fate}"] += 1
        self._send(key, shopper, credits)

    def hear(self, note: Note, counts: Counter[str]) -> None:
        match note:
            case Touched(key, touch):
                shopper = self._shopper(key, touch.decided_ms, counts)
                self._send(key, shopper, shoppers.touch(shopper, touch))
            case Credit(Place(_, seq, slot), deed, taken_back):
                account, entry = self._account(seq), Entry(slot, deed, by_user=True)
                if not taken_back:
                    counts[f"clicks_{self._enter(seq, account, entry) if account else 'late'}"] += 1
                elif (
                    account
                    and entry in account.entries
                    and (seq in self._open or account.decided_ms >= self.final_ms)
                ):
                    account.entries.remove(entry)
                    self._save(seq, account)
            case Tide():
                self._tides.hear(note)
                self._unsealed = True
            case Erasure():
                self._erase(note)

    def _erase(self, erasure: Erasure) -> None:
        """It is kept for the sake of the windows that are open, or not decided yet."""
        self.ledger.put(key := ERASURE + erasure.user, ledger.encode(erasure))
        self.ledger.date(key, erasure.until_ms)
        user = erasure.user
        for key in [key for key, value in self.ledger.values.items() if user in value or user in key]:
            if key.startswith(SHOPPER + user):
                self.ledger.delete(key)
            elif key[:1] == ACCOUNT and (seq := int.from_bytes(key[1:])) not in self._open:
                account = decode_account(self.ledger.values[key])
                if self._is_erased(account):
                    self._drop(seq, account)

    def _is_erased(self, account: Account) -> bool:
        value = self.ledger.values.get(ERASURE + account.user)
        return value is not None and account.ts < decode_erasure(value).until_ms

    def _shopper(self, key: bytes, time_ms: int, counts: Counter[str]) -> Shopper:
        if (value := self.ledger.values.get(key)) is None:
            self.ledger.date(key, time_ms)
            return Shopper([], [])
        counts["clicks_unattributed"] += shoppers.forget(shopper := decode_shopper(value), self.final_ms)
        return shopper

    def _send(self, key: bytes, shopper: Shopper, credits: Sequence[Credit]) -> None:
        self.ledger.put(key, ledger.encode(shopper))
        self.notes += [(credit.place.shard, credit) for credit in credits]

    # At each tick

    def close(self, table: Decisions, write: Callable[[Decisions], list[bytes]]) -> None:
        """Put their rewards into windows that have closed, and keep the outcomes that may be corrected."""
        if not self._open:
            return
        seqs, kept = table.numbers[:, SEQ].tolist(), {}
        for row in [row for row, seq in enumerate(seqs) if seq in self._open]:
            self._open.remove(seqs[row])
            account = decode_account(self.ledger.values[_key(ACCOUNT, seqs[row])])
            first, end = table.starts.item(row), table.starts.item(row + 1)
            rewards = table.rewards[first:end].tolist()
            earned = {
                slot: each for slot, each in self._terms.rewards(account).items() if rewards[slot] != HIDDEN
            }
            for slot, each in earned.items():
                rewards[slot] = table.rewards[first + slot] = each
            if earned and not (table.numbers.item(row, FLAGS) & EXCLUDING or self._is_erased(account)):
                account.rewards, kept[row] = [0.0 if isnan(each) else each for each in rewards], account
                account.entries = [each for each in account.entries if each.slot in earned]
            else:
                self._drop(seqs[row], account)
        for row, outcome in zip(kept, write(table.take(np.array([*kept]))) if kept else (), strict=True):
            self.ledger.put(_key(ACCOUNT, seqs[row]), ledger.encode(kept[row]))
            self.ledger.put(_key(OUTCOME, seqs[row]), ledger.pack_outcome(outcome))
            self._file(seqs[row], kept[row])

    def revisions(self) -> list[Revision]:
        """One for each closed window whose rewards have changed since the last call."""
        found, revised, self._revised = [], self._revised, {}
        for seq in revised:
            account = decode_account(self.ledger.values[_key(ACCOUNT, seq)])
            before, earned = account.rewards or [], self._terms.rewards(account)
            if (after := [earned.get(slot, each) for slot, each in enumerate(before)]) != before:
                account.rewards, account.revision = after, account.revision + 1
                self.ledger.put(_key(ACCOUNT, seq), ledger.encode(account))
                outcome = self._outcome(seq)
                found.append(Revision(self._shard, account.id, outcome, account.revision, before, after))
        return found

    def age(self, joined_ms: int, most_bytes: float, counts: Counter[str]) -> None:
        """Forget what can take no more events, and the oldest of what does not fit. Call `revisions` first.

        All that Kafka held at `joined_ms` has been joined.
        """
        if self._on and (tide := self._tides.announce(joined_ms)):
            self.notes += [(shard, tide) for shard in range(self._shards)]
        self.final_ms = max(self.final_ms, self._tides.settled_ms - self._span_ms)
        final_ms = self.final_ms if self._on else _NEVER
        for time_ms, key in islice(self.ledger.oldest(final_ms, most_bytes), _FORGET_LIMIT):
            if key[:1] == ACCOUNT:
                self._drop(int.from_bytes(key[1:]), decode_account(self.ledger.values[key]))
            elif key[:1] == ERASURE:
                if decode_erasure(self.ledger.values[key]).until_ms <= time_ms:  # or else it was renewed
                    self.ledger.delete(key)
                continue
            elif (
                latest_ms := shoppers.latest_ms(shopper := decode_shopper(self.ledger.values[key]))
            ) > time_ms:
                self.ledger.date(key, latest_ms)
                continue
            else:
                counts["clicks_unattributed"] += shoppers.forget(shopper, _NEVER)
                self.ledger.delete(key)
            counts["ledger_overflow"] += time_ms >= final_ms

    def changes(self) -> dict[bytes, bytes | None]:
        """The records for this shard's partition of the ledger."""
        if (changes := self.ledger.changes()) or self._unsealed:
            self.serial, self._unsealed = self.serial + 1, False
            changes[SEAL] = ledger.encode(
                Seal(self.serial, len(self.ledger.values), self.final_ms, self._tides.heard)
            )
        return changes

    def _account(self, seq: int) -> Account | None:
        value = self.ledger.values.get(_key(ACCOUNT, seq))
        return decode_account(value) if value else None

    def _outcome(self, seq: int) -> bytes:
        return ledger.unpack_outcome(self.ledger.values[_key(OUTCOME, seq)])

    def _save(self, seq: int, account: Account) -> None:
        self.ledger.put(_key(ACCOUNT, seq), ledger.encode(account))
        if account.rewards is not None:
            self._revised[seq] = None

    def _file(self, seq: int, account: Account) -> None:
        self._closed[account.id] = seq
        self.ledger.date(_key(ACCOUNT, seq), account.decided_ms)

    def _drop(self, seq: int, account: Account | None) -> None:
        self.ledger.delete(_key(ACCOUNT, seq))
        self.ledger.delete(_key(OUTCOME, seq))
        self._revised.pop(seq, None)
        if account and self._closed.get(account.id) == seq:
            del self._closed[account.id]


def _key(kind: bytes, seq: int) -> bytes:
    return kind + seq.to_bytes(8)
