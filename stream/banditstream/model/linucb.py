"""LinUCB as a library (Li, Chu, Langford and Schapire, 2010), disjoint and hybrid."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy import ascontiguousarray
from numpy.typing import ArrayLike, NDArray

from banditstream.arrays import Floats, Ints, Mask
from banditstream.errors import InputError, SettingsError
from banditstream.model import checks, kernels, names, statistics
from banditstream.model.columns import Recast
from banditstream.model.diagonal import Diagonal
from banditstream.model.kernels import ALPHA, DRAWS, ROOM, SEED, Walked, choose_one, learn_one
from banditstream.model.lanes import WIDTH
from banditstream.model.ledger import Ledger
from banditstream.model.posterior import Posterior, Tuning
from banditstream.model.roster import ID_TYPES, Arm, Roster, as_arm
from banditstream.model.spec import ModelSpec, Totals
from banditstream.model.storage import read_model, write_model
from banditstream.model.tastes import TasteWatch

Arms = Iterable[Arm]
Features = ArrayLike | Mapping[str, float]

_NOBODY = np.empty(0, np.int64)
_FLOAT = np.dtype(np.float64)
_UNNAMED = frozenset({list, tuple, np.ndarray})
_JOURNAL_LINES = 1024
_REFACTOR_EVERY = 32_768  # rank-one updates, for each 64 arms
_DIAGONAL_FROM = 48  # context features


class LinUCB:
    """A contextual bandit that is linear in the context, and in its products with the arm's features.

    With `alpha`, `ridge` and `shared_ridge` given, this is exactly the paper's model: Algorithm 1
    when `arm_dim` is 0, and Algorithm 2 otherwise. Each one that is left out tunes itself. A call
    that raises `InputError` leaves the model unchanged. Calls must not overlap between threads.

    Features that come with names, as in a pandas or Polars frame, go by name. The first that it learns
    from set `context_names` and `arm_names`, the order in which plain lists and arrays are read.
    """

    def __init__(
        self,
        context_dim: int,
        arm_dim: int = 0,
        alpha: float | None = None,
        ridge: float | None = None,
        shared_ridge: float | None = None,
        seed: int = 0,
        *,
        half_life_s: float | None = None,
        diagonal: bool | None = None,
    ) -> None:
        self.spec = ModelSpec(
            context_dim, arm_dim, "linucb", alpha, ridge, shared_ridge, half_life_s=half_life_s, seed=seed
        )
        if diagonal and not self.spec.adapts:
            raise SettingsError("a diagonal model tunes its own priors: leave out ridge and shared_ridge")
        is_large = self.spec.adapts and self.spec.context_dim >= _DIAGONAL_FROM
        self.diagonal = is_large if diagonal is None else bool(diagonal)  # its widths ignore covariances
        self.encoding: int | None = None  # a checksum of the feature settings, if a worker learned it
        self.context_names: names.Names = None
        self.arm_names: names.Names = None
        self._ledger = Ledger(self.spec)
        self._shape = (self.spec.context_dim,)
        self._now_s: float | None = None
        self._warned = False
        self._tuning: Tuning | None = None
        self._tuned_at_solve = False  # or else the last solve kept an earlier tuning
        self._watch, self._moved_at = TasteWatch(), -np.inf  # the outcomes when features last changed
        # Single outcomes wait here, and enter the statistics together.
        self._journal, self._lines = np.empty((_JOURNAL_LINES, self.spec.context_dim + 2)), 0
        self._state = np.zeros(WIDTH)
        self._state[SEED] = np.random.SeedSequence(self.spec.seed).generate_state(1, np.uint64)[0] >> 11
        self._state[ROOM] = self._full_room = -1

    @property
    def arms(self) -> list[Arm]:
        """The live arms, in the order they were added."""
        roster = self._pool()
        return roster.ids[: roster.live]

    @property
    def alpha(self) -> float:
        """The α in use: as given, or as tuned so far."""
        return float(self._solved(retune=True)[ALPHA]) if self.spec.alpha is None else self.spec.alpha

    def add_arm(self, arm: Arm, features: Features | None = None) -> None:
        """Add an arm, or give a live one new features. Under a given ridge, it always had them."""
        given = () if features is None else features
        values, named = names.row(f"arm {arm!r}: features", given, self.spec.arm_dim, self.arm_names)
        if self._edit().add(as_arm(arm), values):
            self._moved_at = np.inf
            self._watch.ignore(str(as_arm(arm)))
        self.arm_names = named

    def retire_arm(self, arm: Arm) -> None:
        """Take an arm out of the pool. What it taught the shared block stays; added again, it is new."""
        self._edit().retire(arm)

    def score(self, contexts: ArrayLike) -> tuple[Floats, Floats]:
        """Means and widths, each (rows, arms). The upper confidence bound is mean + alpha × width."""
        x = self._contexts(contexts)[0]
        means, widths = np.empty((2, len(x), self._ledger.roster.live))
        if means.size:
            kernels.score_many(self._solved(retune=True), x.ravel(), _NOBODY, means, widths)
        return means, widths

    def choose(self, context: Features, candidates: Iterable[Arm] | None = None) -> Arm:
        """The arm with the highest bound, among the live `candidates` if given. Ties are broken at random."""
        roster = self._ledger.roster if self._ledger.is_tidy else self._pool()
        listed = _NOBODY if candidates is None else roster.offered(candidates)
        try:
            x = ascontiguousarray(context, _FLOAT)
            position = (
                choose_one(self._state, x, listed)
                if (x is context or type(context) in _UNNAMED) and x.shape == self._shape
                else -1
            )
        except TypeError, ValueError, OverflowError:
            position = -1
        if position < 0:
            if type(candidates) is list:
                listed = np.array(roster.candidates(candidates))
            x = names.row("context", context, self.spec.context_dim, self.context_names)[0]
            position = self._choose(x[None], np.array([0, len(listed)]), listed)[0]
        return roster.ids[position]

    def choose_batch(self, contexts: ArrayLike, candidates: Iterable[Any] | None = None) -> NDArray[Any]:
        """An array of arm ids. `candidates` is one list of ids for all rows, or a list (or None) for each."""
        x, roster = self._contexts(contexts)[0], self._pool()
        starts, listed = (
            (_NOBODY, _NOBODY) if candidates is None else roster.candidates_by_row(candidates, len(x))
        )
        return roster.array.take(self._choose(x, starts, listed))

    def learn(self, context: Features, arm: Arm, reward: float) -> None:
        """Take in one outcome."""
        try:
            x, position = ascontiguousarray(context, _FLOAT), self._ledger.roster.index[arm]
            if (
                (x is context or type(context) in _UNNAMED)
                and (type(arm) is str or type(arm) in ID_TYPES)
                and x.shape == self._shape
                and learn_one(self._state, self._journal, (line := self._lines), x, position, float(reward))
            ):
                self._lines = line = line + 1
                if line == _JOURNAL_LINES:
                    self._books()
                return
        except KeyError, TypeError, ValueError, OverflowError:
            pass
        x, named = names.row("context", context, self.spec.context_dim, self.context_names)
        self.learn_batch(x, [arm], [checks.number("reward", reward)])
        self.context_names = named

    def learn_batch(
        self, contexts: ArrayLike, arms: Arms, rewards: ArrayLike, *, expected: bool = False
    ) -> None:
        """Take in outcomes. With `expected`, they also close the windows that `expect` opened."""
        x, named, positions = self._events(contexts, arms)
        values = checks.vector("rewards", rewards, len(x))
        self.context_names = named
        self._enter(positions, x, values)
        if expected:
            statistics.add_open(self._edit(retune=False).rows, positions, x, -1.0)
        elif len(x) <= self._state[ROOM] and (
            self.diagonal or len(x) <= 512 + self._ledger.rows.shape[0] * x.shape[1] // 16
        ):
            kernels.learn_many(self._state, x.ravel(), positions, values)
        else:
            self._state[ROOM] = -1  # solving from the statistics is cheaper

    def expect(self, contexts: ArrayLike, arms: Arms) -> None:
        """Open a window for each shown arm whose reward is not known yet. Widths narrow now; means wait."""
        x, self.context_names, positions = self._events(contexts, arms)
        statistics.add_open(self._edit(retune=False).rows, positions, x, 1.0)

    def advance(self, now_s: float) -> None:
        """Move event time on, so that what has been learned fades by `half_life_s`. It never goes back."""
        now_s = checks.number("now_s", now_s)
        if self.spec.half_life_s is None:
            raise SettingsError("advance needs a model made with half_life_s")
        if self._now_s is None or now_s > self._now_s:
            self._edit().decay(self._fading(now_s))
            self._now_s = now_s

    def merge(self, other: LinUCB) -> None:
        """Add what another model with the same settings has learned, as if this one had seen it too."""
        if dataclasses.replace(other.spec, seed=self.spec.seed) != self.spec:
            raise SettingsError(f"models with different settings cannot merge: {self.spec} and {other.spec}")
        if len({self.encoding, other.encoding} - {None}) > 1:
            raise SettingsError("models that were learned with different [features] settings cannot merge")
        theirs = Recast(
            self.spec.context_dim,
            self.spec.arm_dim,
            names.places("contexts", self.context_names, other.context_names, self.spec.context_dim),
            names.places("arm features", self.arm_names, other.arm_names, self.spec.arm_dim),
        ).totals(other._books().totals())
        self._books().check_merge(theirs)
        self.context_names = self.context_names or other.context_names
        self.arm_names = self.arm_names or other.arm_names
        self.encoding = other.encoding if self.encoding is None else self.encoding
        if other._now_s is not None and self.spec.half_life_s:
            self.advance(other._now_s)
        self._edit().merge(other._pool().ids, theirs, other._fading(self._now_s))
        self._watch = TasteWatch()

    def walk_log(
        self,
        contexts: ArrayLike,
        logged: Ints,
        rewards: ArrayLike,
        learnable: Mask,
        pool_starts: Ints = _NOBODY,
        pools: Ints = _NOBODY,
        *,
        epsilon: float | None = None,
        random_ties: bool = True,
    ) -> Walked:
        """Walk a log as in the paper's offline evaluation; call again with the next part of it.

        For each event in turn the policy picks from the event's pool: by upper bound, or ε-greedily
        if `epsilon` is given. If that is the logged arm and the event is `learnable`, the model
        learns it. The greedy pick is what the deployment bucket would have shown.

        All arms, here and in the result, are positions in `self.arms`. Event i's pool is
        `pools[pool_starts[i]:pool_starts[i + 1]]`, without repeats; an empty one means every live
        arm. Without `random_ties`, a tie goes to the first in the pool.
        """
        (x, named), live = self._contexts(contexts), self._pool().live
        values = checks.vector("rewards", rewards, len(x))
        logged, pools = checks.whole_numbers("logged", logged), checks.whole_numbers("pools", pools)
        pool_starts = checks.whole_numbers("pool_starts", pool_starts)
        log = kernels.LoggedEvents(x.ravel(), logged, values, np.array(learnable, bool), pool_starts, pools)
        checks.walkable(log, live)
        self.context_names = named
        picks, chances = np.empty((2, len(x)), np.int64), np.empty((4, len(x)))
        out, first = Walked(picks[0], picks[1], chances[0], chances[1], chances[2], chances[3]), 0
        while first < len(x):
            rate = -1.0 if epsilon is None else float(epsilon)
            end = kernels.walk_log(self._solved(), log, first, rate, bool(random_ties), out)
            seen = first + np.flatnonzero(
                (out.picks[first:end] == logged[first:end]) & log.learnable[first:end]
            )
            self._enter(logged[seen], x[seen], values[seen])
            first = end
        return out

    def totals(self) -> Totals:
        """A copy of the statistics."""
        totals = self._books().totals()
        return totals._replace(
            arms=list(totals.arms),
            features=totals.features.copy(),
            rows=totals.rows.copy(),
            archive=totals.archive.copy(),
            past=dict(totals.past),
        )

    @classmethod
    def from_totals(cls, spec: ModelSpec, totals: Totals, *, now_s: float | None = None) -> Self:
        """The model of these statistics, as of `now_s`. It chooses by upper bound, whatever the policy."""
        return cls._restored(spec, totals, list(totals.arms), now_s)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a versioned file without pickle, atomically."""
        extras = {"ids": self._pool().ids, "draws": self._state[DRAWS], "now_s": self._now_s}
        extras["diagonal"] = self.diagonal
        known = {"features": self.encoding, "context_names": self.context_names, "arm_names": self.arm_names}
        extras |= {key: value for key, value in known.items() if value is not None}
        write_model(Path(path), self.spec, self._books().totals(), extras)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        spec, totals, header = read_model(Path(path))
        model = cls._restored(spec, totals, header["ids"], header["now_s"])
        model._state[DRAWS], model.encoding = header["draws"], header.get("features")
        model.diagonal = header.get("diagonal", False)
        model.context_names = tuple(header.get("context_names") or ()) or None
        model.arm_names = tuple(header.get("arm_names") or ()) or None
        return model

    @classmethod
    def _restored(cls, spec: ModelSpec, totals: Totals, ids: list[Arm], now_s: float | None) -> Self:
        model = cls(spec.context_dim, seed=spec.seed, diagonal=False)
        model.spec, model._ledger, model._now_s = spec, Ledger(spec), now_s
        model._ledger.restore(ids, totals)
        return model

    def _fading(self, now_s: float | None) -> float:
        if now_s is None or self._now_s is None or self.spec.half_life_s is None:
            return 1.0
        return float(0.5 ** ((now_s - self._now_s) / self.spec.half_life_s))

    def _contexts(self, contexts: ArrayLike) -> tuple[Floats, names.Names]:
        return names.rows("contexts", contexts, self.spec.context_dim, self.context_names)

    def _events(self, contexts: ArrayLike, arms: Arms) -> tuple[Floats, names.Names, Ints]:
        (x, named), positions = self._contexts(contexts), self._ledger.roster.positions(arms)
        if len(positions) != len(x):
            raise InputError(f"there are {len(x)} contexts but {len(positions)} arms")
        return x, named, positions

    def _choose(self, x: Floats, starts: Ints, candidates: Ints) -> Ints:
        if not self._ledger.roster.live:
            raise InputError("there are no arms to choose from; call add_arm first")
        if not self._warned and checks.lacks_constant(x):
            self._warned = True
            warnings.warn(checks.NO_CONSTANT, stacklevel=3)
        chosen = np.empty(len(x), np.int64)
        kernels.choose_many(self._solved(), x.ravel(), starts, candidates, chosen)
        return chosen

    def _books(self) -> Ledger:
        """The ledger, with the journal entered."""
        if self._lines:
            lines = self._journal[: self._lines]
            x, arms, rewards = lines[:, :-2].copy(), lines[:, -2].astype(np.int64), lines[:, -1].copy()
            self._lines = 0
            self._enter(arms, x, rewards)
        return self._ledger

    def _enter(self, arms: Ints, x: Floats, rewards: Floats) -> None:
        ledger, watch = self._ledger, self._watch
        statistics.add_outcomes(ledger.rows, arms, x, rewards, np.ones(len(x)))
        watch.unseen += len(x)
        if watch.is_due and (factor := watch.review(ledger.rows_of)) < 1:
            ledger.decay(factor)
            self._state[ROOM], self._tuning = -1, None

    def _pool(self) -> Roster:
        """The roster, with the live arms first."""
        if not self._ledger.is_tidy:
            self._books().tidy()
        return self._ledger.roster

    def _edit(self, retune: bool = True) -> Ledger:
        """The ledger, for a change that rank-one updates cannot follow."""
        self._state[ROOM] = -1
        if retune:
            self._tuning = None
        return self._books()

    def _solved(self, retune: bool = False) -> Floats:
        """The kernels' state, refactored from the statistics if that is due.

        With `retune`, tuned values are brought fully up to date, so the order of outcomes leaves no trace.
        """
        room = self._state[ROOM]
        if retune and self.spec.tunes_itself and not (self._tuned_at_solve and room == self._full_room):
            self._tuning = None
        elif room >= 0:
            return self._state
        totals = self._books().totals()
        solved = (Diagonal if self.diagonal else Posterior)(self.spec, totals, self._tuning)
        outcomes, live = solved.outcomes, totals.live
        self._tuned_at_solve = solved.tuning is not self._tuning
        self._tuning = solved.tuning if self.spec.tunes_itself else None
        room = solved.tuning.room(outcomes) if self._tuning else np.inf
        is_waiting = totals.rows[:, statistics.OPEN].any()
        if isinstance(solved, Diagonal):  # whose updates are cheap beside its solves
            state, room = solved.state(), max(room, min(7 * outcomes, 4 * self.spec.context_dim))
        else:
            state = solved.scoring_state(solved.alpha) if is_waiting else solved.learning_state()
        # Rank-one updates do not see what a change of features teaches, so solves soon follow one.
        self._moved_at = min(self._moved_at, outcomes)
        room = min(room, _REFACTOR_EVERY * (1 + live // 64), 16 + outcomes - self._moved_at)
        self._full_room = 0 if is_waiting else int(room)
        if self.spec.watches_tastes and self._watch.wants(outcomes):
            self._watch.expect(totals.arms, solved.theta, totals.rows)
        state[ROOM], state[SEED], state[DRAWS] = (
            self._full_room if live else -1,
            self._state[SEED],
            self._state[DRAWS],
        )
        self._state = state
        return state
