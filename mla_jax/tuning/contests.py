"""Checks each stage's candidates, and then times those that are right.

A stage is timed within the whole call. Only there does a kernel that fuses the cache write meet one
that leaves it to the next stage, and do the copies between stages count.
"""

from collections.abc import Mapping, Sequence

from mla_jax.runtime import timing
from mla_jax.runtime.programs import JaxProgram
from mla_jax.runtime.timing import Spread
from mla_jax.runtime.trials import Site, Trial
from mla_jax.runtime.types import SomeTiling
from mla_jax.runtime.winners import Key, Winner
from mla_jax.tuning import values
from mla_jax.tuning.calls import GivenCall, Layers, Outcome
from mla_jax.tuning.limits import Limits
from mla_jax.tuning.result import Contender, Contest

# A smaller gain may not be there on the next machine.
_LEAST_GAIN = 0.02
_LONGEST_REASON = 200
_FUSED = "an earlier stage does its work"
_IDLE = "the result does not depend on it with these values, so its kernel stays unproved"


def hold_contests(call: GivenCall, sites: Sequence[Site], *, is_named: bool) -> list[Contest]:
    """Stages take turns. The earlier ones run as they won, and the later ones as by default."""
    want = call.run(Trial({}))
    limits = values.limits_for(sites, want)
    idle = [site.key for site in sites if site.is_unproved and not _is_in_use(call, site, want)]
    left_out = [Contest(key, None, {}, {}, None, _IDLE) for key in idle]
    sites = [site for site in sites if site.key not in idle]
    if not sites:
        return left_out
    dropped = {site.key: _faults(call, site, want, limits) for site in sites}
    layers = Layers(call, want, interpret=sites[0].device.interpret)

    right = {s.key: [t for t in s.candidates if t not in dropped[s.key]] for s in sites}
    running: dict[Key, Contender] = {}
    for site in sites:
        runs_kernel = right[site.key] and (is_named or not site.defaults_to_xla)
        running[site.key] = right[site.key][0] if runs_kernel else None

    contests, reached = [], call.stages(running)
    for site in sites:
        default = None if site.defaults_to_xla else site.candidates[0]
        if site.key not in reached:
            contests.append(Contest(site.key, default, {}, dropped[site.key], None, _FUSED))
            continue
        times, failures = _time(layers, site.key, right[site.key], running)
        winner = _judge(site, times)
        if (chosen := winner.choose(is_named=is_named)) != running[site.key]:
            running[site.key] = chosen
            reached = call.stages(running)
        contests.append(Contest(site.key, default, times, dropped[site.key] | failures, winner))
    return contests + left_out


def _is_in_use(call: GivenCall, site: Site, want: Outcome) -> bool:
    """A kernel in a branch that these values do not take would compile, but never be compared."""
    return not values.is_identical(call.run(Trial({}, blanked=site.key)), want)


def _faults(call: GivenCall, site: Site, want: Outcome, limits: Limits) -> dict[SomeTiling, str]:
    """All other stages run on XLA, so a difference is this candidate's."""
    faults, tokens = {}, site.tokens * call.shares
    for tiling in site.candidates:
        try:
            got = call.run(Trial({site.key: tiling}))
        except Exception as error:  # Pallas, Mosaic and XLA each raise their own.
            faults[tiling] = _failure(error)
            continue
        if (difference := values.difference(got, want, tokens, limits)) is not None:
            faults[tiling] = difference
        del got  # The next candidate needs the room for its cache.
    return faults


def _time(
    layers: Layers, key: Key, tilings: Sequence[SomeTiling], running: Mapping[Key, Contender]
) -> tuple[dict[Contender, Spread], dict[SomeTiling, str]]:
    """The times of XLA and the tilings, and why any did not compile beside the other stages."""
    programs: dict[Contender, JaxProgram] = {None: layers.compile(Trial({**running, key: None}))}
    failures = {}
    for tiling in tilings:
        try:
            programs[tiling] = layers.compile(Trial({**running, key: tiling}))
        except Exception as error:
            failures[tiling] = _failure(error)
    timers = {contender: layers.timer(program) for contender, program in programs.items()}
    return timing.interleaved(timers), failures


def _judge(site: Site, times: Mapping[Contender, Spread]) -> Winner:
    """What would run untuned keeps its place, unless another clearly wins."""
    kernels, default = [tiling for tiling in times if tiling is not None], site.candidates[0]
    if not kernels:
        return Winner(None, prefers_xla=True)
    if default in times:
        kernels = [tiling for tiling in kernels if _clearly_beats(times[tiling], times[default])]
    best = min(kernels, key=lambda tiling: times[tiling].median, default=default)
    if site.defaults_to_xla:
        return Winner(best, prefers_xla=not _clearly_beats(times[best], times[None]))
    return Winner(best, prefers_xla=_clearly_beats(times[None], times[best]))


def _clearly_beats(challenger: Spread, holder: Spread) -> bool:
    return challenger.high < holder.low and challenger.median < (1 - _LEAST_GAIN) * holder.median


def _failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"it failed with {type(error).__name__}: {first_line[:_LONGEST_REASON]}"
