"""What `autotune` returns."""

import dataclasses
import os
from collections.abc import Iterator, Mapping

from mla_jax.runtime.explain import StageChoice
from mla_jax.runtime.timing import Spread
from mla_jax.runtime.types import SomeTiling
from mla_jax.runtime.winners import Entry, Key, Winner
from mla_jax.tuning import files

Contender = SomeTiling | None  # None is XLA.


@dataclasses.dataclass(frozen=True)
class Contest:
    """How the contenders for one stage fared."""

    key: Key
    default: Contender  # what an untuned call runs, if it names no implementation
    times: Mapping[Contender, Spread]  # of the whole call
    dropped: Mapping[SomeTiling, str]  # with the reason
    winner: Winner | None
    why_not_timed: str | None = None  # It is there if there is no winner.

    def lines(self) -> Iterator[str]:
        yield f"{self.key.stage} ({self.key.device})"
        if self.winner is None:
            yield f"  not timed: {self.why_not_timed}"
        for contender, spread in sorted(self.times.items(), key=lambda item: item[1].median):
            time = f"{spread.median * 1e6:,.1f} ± {(spread.high - spread.low) / 2 * 1e6:,.1f} µs"
            yield f"  {self._verdict(contender):12}{time:>22}  {self._name(contender)}"
        for tiling, reason in self.dropped.items():
            yield f"  {'dropped':36}{self._name(tiling)}: {reason}"

    def _verdict(self, contender: Contender) -> str:
        assert self.winner is not None
        if contender is None:
            return "won" if self.winner.prefers_xla else ""
        if contender == self.winner.tiling:
            return "best kernel" if self.winner.prefers_xla else "won"
        return ""

    def _name(self, contender: Contender) -> str:
        return f"{contender or 'XLA'}{' (default)' if contender == self.default else ''}"


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    """Prints as a table of what was timed, what was dropped, and what won."""

    contests: tuple[Contest, ...]
    untuned: tuple[StageChoice, ...]  # the stages that only XLA can run

    def entries(self) -> dict[Key, Entry]:
        return {c.key: c.winner.entry() for c in self.contests if c.winner is not None}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Adds these winners to a JSON file, for `load_tuning`. Its other entries stay.

        Args:
          path: a new file, or one of tunings.

        Raises:
          ValueError: the file holds anything else. It is left alone.
          FileNotFoundError: its folder does not exist.
        """
        files.save(path, self.entries())

    def __repr__(self) -> str:
        if self.contests:
            lines = ["Times are of the whole call: the median ± half the interquartile range."]
        else:
            lines = ["Nothing was tuned: only XLA runs this call."]
        lines += (line for contest in self.contests for line in contest.lines())
        lines += dict.fromkeys(f"{s.name} stays on XLA: {s.reason}" for s in self.untuned)
        return "\n".join(lines)
