"""A consumer group and its coordinators in memory, on a simulated clock. All chance comes from one seed."""

import heapq
import itertools
import random
import zlib
from collections import Counter
from functools import partial

from banditstream.formats.records import STOCK_BYTES
from banditstream.kafka.ports import Assignment, Interrupted
from banditstream.kafka.topics import PARTITIONED, ROLES
from tests.worker.fake_log import Log, Reader, Transaction

SESSION_S = 1.5


class Crash(BaseException):
    """kill -9."""


class Cluster:
    """Also the workers' clock. `faults` scales the chance of every fault; `meanwhile` runs other workers."""

    def __init__(self, settings, partitions, seed):
        self.settings, self.random, self.now = settings, random.Random(seed), 1.7e9
        self.logs = {role: [Log() for _ in range(partitions if role in PARTITIONED else 1)] for role in ROLES}
        self.partitioners = dict.fromkeys(ROLES, lambda key: zlib.crc32(key.encode()))
        self.faults, self.seen = 0.0, Counter()
        self.transaction_s = self.random.choice([1, 4]) * SESSION_S  # a zombie's may outlive its session
        self.meanwhile = self.sleep
        self.offsets, self.unstable = {}, []
        self.generation, self.members, self.rebalancing = 0, {}, False
        self._due, self._order = [], itertools.count()

    def time(self):
        return self.now

    monotonic = time

    def sleep(self, seconds):
        until = self.now + seconds
        while self._due and self._due[0][0] <= until:
            self.now, _, action = heapq.heappop(self._due)
            action()
        self.now = until
        for link in list(self.members):
            if link.heard + SESSION_S < self.now:
                self.leave(link)

    def later(self, seconds, action):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

    def chance(self, odds, name=None):
        happens = self.faults and self.random.random() < odds * self.faults
        if happens and name:
            self.seen[name] += 1
        return happens

    def produce(self, role, key, value):
        logs = self.logs[role]
        logs[self.partitioners[role](key) % len(logs)].append(key, value)

    def read(self, role):
        for partition, log in enumerate(self.logs[role]):
            yield from ((partition, each.offset, each.value) for each in log.entries if each.visible)

    def leave(self, link):
        if self.members.pop(link, False) is not False:
            self.rebalancing = True

    def rejoin(self, link):
        """Once every member has given up its partitions, deal them out again."""
        self.members[link], self.rebalancing = None, True
        if not any(self.members.values()):
            self.generation, self.rebalancing = self.generation + 1, False
            links = self.random.sample(list(self.members), len(self.members))
            for first, each in enumerate(links):
                partitions = range(first, len(self.logs["relay"]), len(links))
                self.members[each] = Assignment(self.generation, tuple(partitions), each)

    def finish(self, transaction, committed):
        """The outcome is fixed at once, but each partition hears of it in its own time."""
        if transaction.committed is None:
            transaction.committed = committed
            for target in (*transaction.logs, None):
                mark = partial(self.mark, transaction, target)
                self.later(self.random.random(), mark) if self.chance(0.05) else mark()

    def mark(self, transaction, log):
        if log and transaction in log.open:
            log.mark(transaction)
        elif not log and transaction in self.unstable:
            self.unstable.remove(transaction)
            if transaction.committed:
                self.offsets |= {commit[:2]: commit for commit in transaction.offsets}


class Link:
    """One thread's `kafka.ports.Link`. Any call may crash it, or freeze it while the others go on."""

    def __init__(self, cluster, who=""):
        self._who = who
        self.sleep = cluster.meanwhile if who else cluster.sleep  # no decision waits for the second thread
        self.cluster, self.heard, self.readers = cluster, cluster.now, {}
        self._assignment = self._transaction = None

    def call(self, name, freezes=1):
        cluster = self.cluster
        if cluster.chance(0.0015 * min(freezes, 3), f"{self._who}crash in {name}"):
            raise Crash
        if cluster.chance(0.0015 * freezes, f"{self._who}freeze in {name}"):
            cluster.meanwhile(cluster.random.uniform(0.1, 3 * SESSION_S))
        self.heard = cluster.now

    def partition_counts(self):
        return {role: len(logs) for role, logs in self.cluster.logs.items()}

    def ask_count(self, role):
        count = len(self.cluster.logs[role])
        return lambda wait_s: count

    def assignment(self, wait_s=0):
        cluster = self.cluster
        self.call("assignment")
        self.settle()
        if self not in cluster.members and self._assignment and cluster.chance(0.6):
            return self._assignment  # a zombie that has not heard yet
        if self not in cluster.members or cluster.rebalancing:
            cluster.rejoin(self)
        self._assignment = cluster.members[self]
        if self._assignment is None:
            cluster.sleep(wait_s)
        return self._assignment

    def committed(self, role, partitions, stable):
        cluster = self.cluster
        self.call("committed", 5)
        pending = {commit[:2] for each in cluster.unstable for commit in each.offsets}
        if stable and any((role, partition) in pending for partition in partitions):
            return None
        return {each: cluster.offsets[role, each] for each in partitions if (role, each) in cluster.offsets}

    def ask_committed(self, wanted):
        found = [each for role in wanted for each in self.committed(role, wanted[role], False).values()]
        return lambda wait_s: found

    def ask_offsets(self, role, partitions, end, stable=False):
        cluster, logs = self.cluster, self.cluster.logs[role]
        self.call("ask", 1 if end else 5)  # only a restore asks for first offsets
        offsets = {p: logs[p].stable if stable else logs[p].end if end else logs[p].first for p in partitions}
        down = any(cluster.now < logs[each].down_until for each in partitions)
        ready = cluster.now + (1.0 if down else cluster.random.random() if cluster.chance(0.02) else 0)

        def answer(wait_s):
            if cluster.now < ready:
                return self.sleep(wait_s)
            if down:
                raise Interrupted("no leader")
            return offsets

        return answer

    def reader(self, role, purpose=""):
        if (role, purpose) not in self.readers:
            self.readers[role, purpose] = Reader(self, role)
        return self.readers[role, purpose]

    def commit(self, outgoing, offsets, under):
        cluster = self.cluster
        self.settle()
        self._transaction = transaction = Transaction()
        cluster.later(cluster.transaction_s, partial(cluster.finish, transaction, False))
        for role, keys, values, partitions in outgoing:
            self._step("produce")
            for key, value, partition in zip(keys, values, partitions, strict=True):
                assert len(value or b"") <= STOCK_BYTES
                cluster.logs[role][partition].append(key, value, transaction)
        offsets = list(offsets)
        self._step("offsets")
        if offsets and (under.membership not in cluster.members or under.epoch != cluster.generation):
            cluster.seen[f"{self._who}fenced"] += 1
            cluster.finish(transaction, False)
            raise Interrupted("fenced")
        transaction.offsets = list(offsets)
        cluster.unstable.append(transaction)
        self._step("commit")
        cluster.finish(transaction, True)
        self.call("committing", 3)
        if cluster.chance(0.01, f"{self._who}answer lost"):
            raise Interrupted("the commit timed out, but it had taken effect")

    def _step(self, name):
        self.call(name, 8 if name == "commit" else 3)
        if self._transaction.committed is not None:
            self.cluster.seen["timed out"] += 1
            raise Interrupted("the transaction timed out")
        if self.cluster.chance(0.005, f"{self._who}abort"):
            raise Interrupted(f"{name} failed")

    def settle(self):
        """A producer's next call waits for the markers of its last transaction."""
        if transaction := self._transaction:
            self.cluster.finish(transaction, False)
            for target in (*transaction.logs, None):
                self.cluster.mark(transaction, target)
        self._transaction = None
