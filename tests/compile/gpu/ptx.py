"""Checks of a compiled GPU kernel's synchronisation, which the interpreter cannot see."""

import re

from benchmarks.sass import parse

_FLOW = (
    r"^(?P<label>\$L__BB\w+):"
    r"|(?P<guard>@!?%p\d+\s+)?bra(?:\.uni)?\s+(?P<target>\$L__BB\w+)"
    r"|(?P<end>\b(?:ret|exit);)"
)
_TMA_LOAD = r"cp\.async\.bulk(?:\.tensor\.\dd)?\.shared"
_TMA_STORE = r"cp\.async\.bulk(?:\.tensor\.\dd)?\.global"
_RELEASE = r"mbarrier\.arrive(?!\.expect_tx)"
_BARRIER = r"\bbar(?:rier)?\.(?:cta\.)?sync"
# A block that ended without waiting would let the next launch overtake the one before.
_GLOBAL_ACCESS = r"\b(?:LDG|STG|LD|ST|ATOMG?|RED|UTMALDG|UTMASTG|UBLKCP|EXIT)\b"
_MOST_IN_FLIGHT = 8  # Counting stops here, so that a loop with no wait ends.


def _follow_every_path(ptx, named, advance, state):
    """`advance(state, match)` gives the state after each of the `named` instructions."""
    pattern = "|".join([_FLOW, *(f"(?P<{name}>{text})" for name, text in named.items())])
    steps = list(re.finditer(pattern, ptx, re.M))
    labels = {step["label"]: at for at, step in enumerate(steps) if step["label"]}
    pending, seen = [(0, state)], set()
    while pending:
        at, state = pending.pop()
        if (at, state) in seen:
            continue
        seen.add((at, state))
        step = steps[at]
        state = advance(state, step)
        if step["target"]:
            pending.append((labels[step["target"]], state))
        if not step["end"] and (step["guard"] or not step["target"]):
            pending.append((at + 1, state))


def assert_wgmma_is_waited_for(ptx):
    """A refill or a release may overlap one group of products, and a store or the end none."""

    def advance(state, step):
        uncommitted, in_flight = state
        if step["product"]:
            return True, in_flight
        if step["commit"]:
            return False, min(in_flight + 1, _MOST_IN_FLIGHT)
        if step["wait"]:
            return uncommitted, min(in_flight, int(step["wait"][-1]))
        if step["refill"]:
            assert not uncommitted and in_flight <= 1, "a buffer is refilled under a wgmma"
        if step["store"] or step["end"]:
            assert not uncommitted and in_flight == 0, f"{step[0]} comes before a wgmma's wait"
        return state

    named = {
        "product": r"wgmma\.mma_async",
        "commit": r"wgmma\.commit_group",
        "wait": r"wgmma\.wait_group\S*\s+\d",
        "refill": rf"{_TMA_LOAD}|{_RELEASE}",
        "store": rf"\bst\.|\bstmatrix\.|{_TMA_STORE}",
    }
    _follow_every_path(ptx, named, advance, (False, 0))


def assert_tcgen05_is_waited_for(ptx):
    """Nothing touches a product's operands or sums until all warps have seen its commit arrive."""

    def advance(state, step):
        assert state == "idle" or not (step["touch"] or step["end"]), f"{step[0]} comes too soon"
        if step["product"]:
            assert state != "seen", "a slow warp could miss the barrier's phase"
            return "issued"
        if step["commit"]:
            return "committed"
        if step["wait"] and state == "committed":
            return "seen"
        return "idle" if step["meet"] and state == "seen" else state

    named = {
        "product": r"tcgen05\.mma",
        "commit": r"tcgen05\.commit",
        "wait": r"mbarrier\.try_wait",
        "meet": _BARRIER,
        "touch": rf"tcgen05\.(?:ld|dealloc)|\bst\.shared|\bstmatrix\.|{_TMA_LOAD}",
    }
    _follow_every_path(ptx, named, advance, "idle")


def assert_shared_reads_end_before_writes(ptx):
    """Buffers share addresses, so one warp's write could overtake another warp's read."""

    def advance(is_reading, step):
        assert not (is_reading and step["write"]), f"{step[0]} follows a read with no barrier"
        return bool(step["read"]) or (is_reading and not step["barrier"])

    named = {
        "read": r"\bld\.shared|\bldmatrix\.",
        "write": rf"\bst\.shared|\bstmatrix\.|{_TMA_LOAD}",
        "barrier": _BARRIER,
    }
    _follow_every_path(ptx, named, advance, False)


def assert_vector_loads_may_be_aligned(ptx):
    """A misaligned load compiles, and ends the process on a device. This sees constant offsets."""
    for load in re.finditer(r"ld\.global\S*\.v(\d)\.[a-z](\d+)[^;]*\+(\d+)\];", ptx):
        length, bits, offset = map(int, load.groups())
        assert offset % (length * bits // 8) == 0, f"{load[0]} is misaligned"


def assert_cluster_exchange_is_fenced(ptx):
    """In the order of the text, from the store that a block shares to the load of the others'."""
    names = {
        "stored": r"bulk\.wait_group",
        "meet": _BARRIER,
        "fence": r"fence\.acq_rel\.cluster",
        "arrive": r"mbarrier\.arrive\.shared::cluster",
        "wait": r"mbarrier\.try_wait",
        "proxy": r"fence\.proxy\.async\.global",
        "load": _TMA_LOAD,
    }
    pattern = "|".join(f"(?P<{name}>{text})" for name, text in names.items())
    steps = " ".join(match.lastgroup for match in re.finditer(pattern, ptx))
    # From JAX 0.12.2, the warps meet once more ahead of the arrival.
    release, acquire = "stored (?:meet )+fence (?:meet )?arrive", "wait fence proxy (?:meet )+load"
    fenced = re.findall(f"{release} {acquire}", steps)
    assert len(fenced) == steps.count("arrive") > 0, "a cluster's exchange is not fenced"


def assert_memory_is_touched_after_the_wait(sass):
    """A kernel that starts early may only prefetch, until the launch before it has ended."""
    if "PREEXIT" not in sass:
        return
    code, labels = parse(sass)
    pending, seen = [0], set()
    while pending:
        at = pending.pop()
        if at in seen or code[at].startswith("ACQBULK"):
            continue
        seen.add(at)
        assert not re.search(_GLOBAL_ACCESS, code[at]), f"{code[at]} comes before the wait"
        if target := re.search(r"\bBRA\b.*\((\.L_x_\d+)\)", code[at]):
            pending.append(labels[target[1]])
        if not re.match(r"BRA `|EXIT", code[at]):
            pending.append(at + 1)
