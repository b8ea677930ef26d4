"""Checks a deployment's committed records against the contract. It shares no logic with the engine."""

import json
from collections import Counter, defaultdict
from itertools import chain, pairwise

import numpy as np
import orjson

from banditstream import Visit, WideBandit
from banditstream.formats import lessons
from banditstream.formats.records import unkeyed
from banditstream.model import statistics
from banditstream.model.archive import Archive
from tests.audit_rewards import final_rewards

TOLERANCE = 1e-8


def _parsed(value):
    """The event, or None if it is plainly unusable."""
    try:
        event = orjson.loads(value or b"")
    except orjson.JSONDecodeError:
        return None
    named = isinstance(event, dict) and ("id" in event or {"user", "arm"} <= event.keys())
    return event if named else None


def _in_first_slot(sums):
    """Each arm's moments, with its slots weighed by their effects as docs/mathematics.md has it."""
    merged, effect = {arm: moments.copy() for (arm, slot), moments in sums.items() if slot == 0}, 1.0
    reward, squares = sum(sums.values(), np.zeros((2, 2)) if not sums else 0)[:2, 1]
    for slot in range(1, max((slot for _, slot in sums), default=0) + 1):
        here = {arm: moments for (arm, own), moments in sums.items() if own == slot}
        earned, expected = 2 * (squares / reward if reward else 1) * np.array([effect, 1])
        for arm in here.keys() & merged.keys():
            both = merged[arm][2:, 2:] + here[arm][2:, 2:]
            weights = np.linalg.inv(both + np.diag(1e-9 * both.diagonal() + (both.diagonal() == 0)))
            earned += merged[arm][0, 2:] @ weights @ here[arm][1, 2:]
            expected += here[arm][0, 2:] @ weights @ merged[arm][1, 2:]
        effect = np.clip(earned / expected, 0.01, 100)
        for arm, moments in here.items():
            factors = np.full(len(moments), effect)
            factors[1] = 1  # the reward stays as it is
            merged[arm] = merged.get(arm, 0) + moments * np.outer(factors, factors)
    return merged


def _slate(model, outcome):
    model.add_arms(outcome["arm_features"])
    listed = [each if isinstance(each, dict) else {"id": each} for each in outcome.get("candidates", ())]
    visit = Visit(outcome["context"], listed or None, outcome["user"])
    return model.shown(visit, outcome["arms"])


class Audit:
    """`read(role)` gives a topic's committed (partition, offset, value), in order within each partition.

    Every event must carry its `ts`. `delayed` holds the ids whose clicks reached Kafka after window and
    grace had passed, which may earn nothing. `vector` turns a context into its list of numbers.
    `forgotten` says of an outcome whether it must not be in the model. The site's clocks may have been
    `behind_s` and `ahead_s` off, as far as a worker could tell.
    """

    def __init__(
        self,
        read,
        settings,
        delayed=(),
        vector=lambda context: context,
        forgotten=lambda outcome: False,
        behind_s=60,
        ahead_s=0,
    ):
        self._forgotten, self._behind_s, self._ahead_s = forgotten, behind_s, ahead_s
        self.counts, self.faults, self.examples = Counter(), Counter(), []
        self._settings, self._delayed, self._vector = settings, delayed, vector
        self.totals = defaultdict(lambda: np.zeros(2))  # by placement and bucket: impressions and reward
        self._taught = []  # the outcomes that the wide model must have learned
        # By placement, and then by arm and slot: blocks of rows with a time, a reward and a context.
        self._learned, self._learned_in = defaultdict(lambda: defaultdict(list)), Counter()
        self._letters, self._outages = {}, []
        for *_, value in read("dead_letters"):
            letter = json.loads(value)
            place = letter["topic"], letter["partition"], letter["offset"]
            self._expect(place not in self._letters, "doubled dead letter", letter)
            self._letters[place] = letter["cause"]
        self.counts["dead_letters"] = len(self._letters)
        self._features, self._retired = {}, set()
        for arm in self._usable("arms", read("arms")):
            if arm.get("retired") or "expires" in arm:
                self._retired.add(str(arm["id"]))
            if isinstance(arm.get("features"), list):
                self._features[str(arm["id"])] = np.array(arm["features"])
        self._clicks = defaultdict(list)  # across partitions, so that a misplaced click shows
        for click in self._usable("clicks", read("clicks")):
            if "outage" in click:
                self._outages.append(click["outage"])
            else:
                self._clicks[str(click.get("id"))].append(click)
        self._corrections, self._final = defaultdict(list), None
        if settings.rewards.events:
            self._work_out_rewards(read)
        # An id's records may stand in any partitions. Sorting them into heaps first keeps the memory down.
        heaps = defaultdict(lambda: ([], [], []))
        for column, role in enumerate(("impressions", "decisions", "outcomes")):
            for record in read(role):
                if role == "outcomes" and self._is_correction(*record):
                    continue
                heaps[hash(str((_parsed(record[2]) or {}).get("id"))) % 64][column].append(record)
        while heaps:
            self._heap(*heaps.popitem()[1])
        for strays in self._corrections.values():
            self._expect(False, "correction without an outcome", strays)

    def _work_out_rewards(self, read):
        first = {}
        for partition, _, value in read("decisions"):
            if (decision := orjson.loads(value))["id"] in self._clicks:
                first.setdefault(decision["id"], decision | {"partition": partition})
        clicks = [click for some in self._clicks.values() for click in some]
        self._final = final_rewards(self._settings, first, clicks)

    def _is_correction(self, partition, offset, value):
        if correction := "corrects" in (record := orjson.loads(value)):
            self._corrections[record["corrects"]["id"], record["corrects"]["seq"]].append(
                (partition, offset, record)
            )
        return correction

    def _corrected(self, partition, offset, value):
        """An outcome with its final rewards, and those that it had in turn."""
        outcome = orjson.loads(value)
        steps = [outcome["rewards"]]
        for *place, record in self._corrections.pop((outcome["id"], outcome["seq"]), ()):
            follows = place[0] == partition and place[1] > offset and "excluded" not in outcome
            found = record["corrects"], record["revision"], record["rewards_before"]
            right = found == (outcome, len(steps), steps[-1]) and record["rewards_after"] != steps[-1]
            self._expect(follows and right, "wrong correction", (outcome, steps, record))
            steps.append(record["rewards_after"])
            self.counts["corrections"] += 1
        return outcome | {"rewards": steps[-1], "steps": steps}

    def _expect(self, holds, fault, example):
        if not holds:
            self.faults[fault] += 1
            self.examples += [f"{fault}: {example}"] * (self.faults[fault] <= 2)

    def _usable(self, role, records):
        topic = self._settings.kafka.topic(role)
        for partition, offset, value in records:
            self.counts[role] += 1
            event, cause = _parsed(value), self._letters.get((topic, partition, offset))
            if event is None:
                self._expect(cause, "lost dead letter", (role, partition, offset))
            elif cause is None:
                yield event
            else:
                misshapen = role == "arms" and len(event.get("features", ())) != self._settings.model.arm_dim
                self._expect(
                    misshapen or any(word in cause for word in ("pool", "slots", "its amount")),
                    "sound event rejected",
                    (event, cause),
                )

    def _heap(self, impressions, decisions, outcomes):
        homes = {}
        for partition, _, value in decisions:
            self._expect(homes.setdefault(_parsed(value)["id"], partition) == partition, "moved id", value)
        decisions = [orjson.loads(value) for *_, value in decisions]
        outcomes = [self._corrected(*record) for record in outcomes]
        self.counts.update(decisions=len(decisions), outcomes=len(outcomes))
        join, undecided, latest = self._settings.join, defaultdict(list), {}
        for event in self._usable("impressions", impressions):
            undecided[str(event["id"])].append(event)
        cut_short = {
            (each["id"], each["seq"]) for each in outcomes if each.get("excluded") in ("lost", "overflow")
        }
        for decision in decisions:
            name, events = decision["id"], undecided[decision["id"]]
            alike = [
                each
                for each in events
                if (each["ts"], each["context"]) == (decision["ts"], decision["context"])
                and each.get("placement") == decision.get("placement")
                and each.get("chosen", decision)["arms"] == decision["arms"]
            ]
            last = latest.get(name)
            early = last and decision["decided"] < last["ts"] + 1000 * join.window_s
            self._expect(
                alike and not (early and (name, last["seq"]) not in cut_short), "doubled decision", decision
            )
            latest[name] = decision
            if alike:
                events.remove(alike[0])
                late_s = (decision["decided"] - decision["ts"]) / 1000 - join.max_decision_delay_s
                if chosen := alike[0].get("chosen"):
                    taken = chosen.items() <= decision.items() and decision.get("logged")
                    self._expect(taken and "stale" not in decision, "altered choice", (decision, chosen))
                elif decision.get("stale"):
                    self._expect(
                        late_s > -self._ahead_s and "shown" not in alike[0], "wrong staleness", decision
                    )
                else:
                    self._expect(
                        late_s <= (60 if last else self._behind_s) or "shown" in alike[0],
                        "wrong staleness",
                        decision,
                    )
        for name, events in undecided.items():
            self._expect(name in latest, "lost decision", events)  # or else they are repeats

        awaited = {(decision["id"], decision["seq"]): decision for decision in decisions}
        closed, learned = set(), defaultdict(list)
        times_decided = Counter(decision["id"] for decision in decisions)
        for outcome in outcomes:
            rewards, excluded = outcome.pop("rewards"), outcome.pop("excluded", None)
            steps = outcome.pop("steps")
            hidden, repeats = outcome.pop("not_shown", []), undecided[outcome["id"]]
            decision = awaited.pop((outcome["id"], outcome["seq"]), None)
            self._expect(decision == outcome, "altered outcome" if decision else "doubled outcome", outcome)
            self._check_rewards(outcome, rewards, hidden, excluded, outcome["id"] in closed)
            if "logged" in outcome or excluded == "conflict":  # a client's record may come second
                self._check_logged(outcome, excluded, repeats, times_decided[outcome["id"]] > 1)
            closed.add(outcome["id"])
            self.counts[excluded or "counted"] += 1
            self.counts.update(rewarded=any(rewards), slots_hidden=len(hidden), logged="logged" in outcome)
            self.counts[outcome["bucket"]] += 1
            placement = outcome.get("placement", "")
            if not excluded:
                self.totals[placement, outcome["bucket"]] += [1, sum(rewards)]
            if not excluded and outcome["bucket"] != "deploy" and not self._forgotten(outcome):
                self.counts["learned"] += 1
                self._learned_in[placement] += 1
                if "arm_features" in outcome:
                    self._taught.append((outcome, steps))
                time, context = min(outcome["ts"], outcome["decided"]), self._vector(outcome["context"])
                for slot, arm in enumerate(outcome["arms"]):
                    if slot not in hidden:
                        learned[placement, (arm, slot)].append([time, rewards[slot], *context])
        for decision in awaited.values():
            self._expect(False, "lost outcome", decision)
        for (placement, cell), rows in learned.items():
            self._learned[placement][cell].append(np.array(rows))

    def _check_logged(self, outcome, excluded, repeats, reused):
        """Nothing is learned from a window in which rewards were lost, or a retry showed other arms."""
        end = outcome["ts"] + 1000 * self._settings.join.window_s
        if any(since <= end and outcome["ts"] <= until for since, until in self._outages):
            self._expect(excluded or self._forgotten(outcome), "outage learned", outcome)
        differs = any(
            each["ts"] <= end and each.get("chosen", outcome)["arms"] != outcome["arms"] for each in repeats
        )
        right = excluded if differs else excluded != "conflict"
        self._expect(right or reused, "wrong conflict", (outcome, excluded, repeats))

    def _check_rewards(self, outcome, rewards, hidden, excluded, reused):
        """A click belongs to its id's first decision in whose window it falls, if that is not cut short."""
        if excluded in ("lost", "overflow"):
            return
        end, arms = outcome["ts"] + 1000 * self._settings.join.window_s, outcome["arms"]
        clicks = self._clicks.pop(outcome["id"], [])
        if later := [click for click in clicks if click["ts"] > end]:
            self._clicks[outcome["id"]] = later
        earned, unseen, unshown, waiting = [[0.0] for _ in arms], set(), False, "deferred" in outcome
        for click in (click for click in clicks if click["ts"] <= end):
            arm = click.get("arm", arms[0] if len(arms) == 1 else None)
            if "slot" in click and "arm" not in click and "slot_ids" in outcome:
                arm = dict(zip(outcome["slot_ids"], arms, strict=False)).get(click["slot"])
            if click.get("activate"):
                waiting = False
            elif click.get("shown") is False and arm in arms and len(arms) > 1:
                unseen.add(arms.index(arm))
            elif click.get("shown") is False:
                unshown = True
            elif arm in arms:
                earned[arms.index(arm)].append(click.get("reward", 1.0))
        unshown = unshown or waiting or len(unseen) == len(arms)
        reason = "stale" if outcome.get("stale") else "not_shown" if unshown else None
        if excluded == "conflict" or ("logged" in outcome and excluded == "outage"):
            reason = excluded
        if self._final is not None:
            owed = [
                0 if reused or at in unseen else self._final.get((outcome["id"], at), 0)
                for at in range(len(arms))
            ]
            right = reused or (hidden, excluded) == (sorted(unseen), reason)
            right = right and (excluded or np.allclose(rewards, owed, rtol=0, atol=1e-9))
            clicks = owed, clicks
        elif reused or outcome["id"] in self._delayed:
            possible = excluded in (reason, None) or "deferred" in outcome
            right = (
                all(map(list.__contains__, earned, rewards, strict=False))
                and possible
                and unseen >= set(hidden)
            )
        else:
            largest = [0.0 if slot in unseen else max(each) for slot, each in enumerate(earned)]
            right = (rewards, hidden, excluded) == (largest, sorted(unseen), reason)
        self._expect(right, "wrong reward", (outcome, rewards, excluded, clicks))

    def check(self):
        assert not self.faults, "\n".join([str(dict(self.faults)), *self.examples])
        assert not self.counts["lost"], f"{self.counts['lost']} windows were given up"
        assert self._settings.join.max_memory_mb < 10 or not self.counts["overflow"], "windows overflowed"
        return self

    def check_report(self, report):
        """Compare the sidecar's report of one placement with the outcomes."""
        for name, figures in report["buckets"].items():
            right = self.totals[report["placement"], name]
            assert np.allclose([figures["impressions"], figures["clicks"]], right), (name, figures, right)
        assert not report["unreadable"]

    def check_model(self, journal):
        """Compare the models that `journal` has read with the outcomes. Returns the largest error."""
        error = max(self._model_error(journal.models, name) for name in self._placements(journal))
        assert error <= TOLERANCE, f"the stored model is {error:.3g} away from the outcomes"
        return error

    def _placements(self, journal):
        found = {name: each.cells.standing.learned for name, each in journal.models.each.items()}
        assert Counter(found) == self._learned_in, "the count of outcomes learned is wrong"
        return found

    def _model_error(self, models, placement):
        cells, totals = models.each[placement].cells, models.each[placement].totals()
        assert not totals.rows[:, statistics.OPEN].any(), "the model still counts open windows"
        spec, sums = cells.spec, self._sums(placement, cells.spec, cells.standing.clock_ms)
        single = all(slot == 0 for _, slot in sums)
        error = self._statistics_error(spec, totals, sums, single)
        # A fold fixes an arm's terms at the slot effects, fading and features known at that moment.
        foldable = (
            single and spec.half_life_s is None and not (self.counts["shadow"] or self.counts["logged"])
        )
        # And where gains and losses cancel, slots are weighed in a way that is not written out here.
        losses = any(rows[:, 1].min() < 0 for rows in chain(*self._learned[placement].values()))
        self.solved = bool(spec.ridge and (foldable or not totals.archive.size) and (single or not losses))
        if self.solved:
            error = max(error, self._solve_error(spec, models.model(placement), _in_first_slot(sums)))
        return error

    def check_weights(self, read, journal):
        """Teach the library the outcomes' JSON, in the lessons' order. The weights must be equal."""
        stored = {name: journal.models.each[name].cells for name in self._placements(journal)}
        models = {
            name: WideBandit(ordered=cells.spec.ordered, half_life_s=cells.spec.half_life_s)
            for name, cells in stored.items()
        }
        waiting = defaultdict(list)
        for outcome, steps in self._taught:  # a context's first field must be a number that tells it apart
            mark = round(next(iter(outcome["context"].values())), 9)
            waiting[outcome["ts"], outcome["decided"], mark] += [
                (outcome, *step) for step in pairwise([None, *steps])
            ]
        for lesson in lessons.decode(unkeyed("lessons", [value for *_, value in read("lessons")])):
            if not isinstance(lesson, lessons.Closed):
                continue
            sizes = np.frombuffer(lesson.examples.sizes, "i2")[: len(lesson.counts)]
            marks = [
                round(x, 9) for x in np.frombuffer(lesson.examples.values)[sizes.cumsum() - sizes].tolist()
            ]
            columns = np.frombuffer(lesson.ts, "i8"), np.frombuffer(lesson.decided, "i8"), marks
            for key, counts in zip(zip(*columns, strict=True), lesson.counts, strict=True):
                if counts and waiting[key]:
                    outcome, before, after = waiting[key].pop(0)
                    slate = _slate(model := models[outcome.get("placement", "")], outcome)
                    if before is None:
                        model.learn(slate, after, now_s=min(key[:2]) / 1000)
                    else:
                        rewards = np.array([before, after], float)
                        model._weights.correct(slate._batch, *rewards, model._greedy.work)
        assert not any(waiting.values()), "some outcomes or corrections have no lesson"
        for name, cells in stored.items():
            ours, theirs = cells.weights, models[name]._weights
            assert not ours.open_windows.any(), "the model still counts open windows"
            assert np.array_equal(ours.table, theirs.table) and np.array_equal(ours.books, theirs.books)

    def _sums(self, placement, spec, clock_ms):
        """For each arm and slot, the weighted moments of (1, reward, context)."""
        sums = {}
        for cell, blocks in self._learned[placement].items():
            rows = np.concatenate(blocks)
            weights = 0.5 ** ((clock_ms - rows[:, 0]) / 1000 / (spec.half_life_s or np.inf))
            rows[:, 0] = 1
            sums[cell] = (rows * weights[:, None]).T @ rows
        return sums

    def _statistics_error(self, spec, totals, sums, single):
        """Arms that never retired must match one by one. Folding rescales later slots, but not the first."""
        dim = spec.context_dim
        found = defaultdict(lambda: np.zeros(totals.rows.shape[1]))
        for arm, slot, row in zip(totals.row_arm, totals.row_slot, totals.rows, strict=True):
            found[totals.arms[arm], slot] += row
        nothing = np.zeros((dim + 2, dim + 2))
        kept = [cell for cell in {*found, *sums} if cell[0] not in self._retired]
        pairs = [(found[cell], sums.get(cell, nothing)) for cell in kept]
        if single:
            pairs.append(
                (totals.rows.sum(axis=0) + Archive(spec, totals.archive).row, sum(sums.values(), nothing))
            )
        errors = [0.0]
        for row, moments in pairs:
            gram, b = statistics.unpack(row, dim)
            ours = np.hstack([row[statistics.COUNT], row[statistics.REWARD], b, gram.ravel()])
            right = np.hstack([moments[0, :2], moments[1, 2:], moments[2:, 2:].ravel()])
            errors.append(np.abs(ours - right).max() / max(1.0, np.abs(right).max()))
        return float(np.max(errors))

    def _solve_error(self, spec, model, sums):
        """One ridge regression over the shared coefficients and those of every arm that was ever shown."""
        dim, shared = spec.context_dim, spec.context_dim * spec.arm_dim
        arms = sorted(set(sums) | set(model.arms))
        precision = np.diag([spec.shared_ridge] * shared + [spec.ridge] * dim * len(arms)).astype(float)
        target, places = np.zeros(len(precision)), {}
        for number, arm in enumerate(arms):
            features = self._features[arm] if shared else np.zeros(0)
            at = np.r_[:shared, shared + number * dim : shared + (number + 1) * dim]
            lift = np.vstack([np.kron(np.eye(dim), features[:, None]), np.eye(dim)])
            places[arm] = at, lift
            if (moments := sums.get(arm)) is not None:
                precision[np.ix_(at, at)] += lift @ moments[2:, 2:] @ lift.T
                target[at] += lift @ moments[1, 2:]
        covariance = np.linalg.inv(precision)
        coefficients = np.linalg.solve(precision, target)
        probes = np.random.default_rng(0).random((2 * dim, dim))
        means, widths = model.score(probes)
        errors = [0.0]
        for column, arm in enumerate(model.arms):
            at, lift = places[arm]
            rows = probes @ lift.T
            width = np.sqrt(np.einsum("ni,ij,nj->n", rows, covariance[np.ix_(at, at)], rows))
            errors += [*abs(means[:, column] - rows @ coefficients[at]), *abs(widths[:, column] - width)]
        return float(np.max(errors))
