"""Checks of a compiled GPU kernel's synchronisation, which the interpreter cannot see."""

import re

_STEP = re.compile(
    r"^(?P<label>\$L__BB\w+):"
    r"|(?P<guard>@!?%p\d+\s+)?bra(?:\.uni)?\s+(?P<target>\$L__BB\w+)"
    r"|wgmma\.(?P<wgmma>mma_async|commit_group)"
    r"|wgmma\.wait_group\S*\s+(?P<allowed>\d)"
    r"|(?P<load>cp\.async\.bulk(?:\.tensor\.\dd)?\.shared)"
    r"|(?P<store>\bst\.|\bstmatrix\.|cp\.async\.bulk(?:\.tensor\.\dd)?\.global)"
    r"|(?P<end>\b(?:ret|exit);)",
    re.M,
)
_MOST_IN_FLIGHT = 8  # Counting stops here, so that a loop with no wait ends.


def assert_wgmma_is_waited_for(ptx):
    """On every path: a refill may overlap one group of products, and a store or the end none."""
    steps = list(_STEP.finditer(ptx))
    labels = {step["label"]: at for at, step in enumerate(steps) if step["label"]}
    pending, seen = [(0, False, 0)], set()
    while pending:
        state = at, uncommitted, in_flight = pending.pop()
        if state in seen:
            continue
        seen.add(state)
        step = steps[at]
        if step["wgmma"] == "mma_async":
            uncommitted = True
        elif step["wgmma"] == "commit_group":
            uncommitted, in_flight = False, min(in_flight + 1, _MOST_IN_FLIGHT)
        elif step["allowed"]:
            in_flight = min(in_flight, int(step["allowed"]))
        elif step["load"]:
            assert not uncommitted and in_flight <= 1, "a buffer is refilled under a wgmma"
        elif step["store"] or step["end"]:
            assert not uncommitted and in_flight == 0, f"{step[0]} comes before a wgmma's wait"
        if step["target"]:
            pending.append((labels[step["target"]], uncommitted, in_flight))
        if not step["end"] and (step["guard"] or not step["target"]):
            pending.append((at + 1, uncommitted, in_flight))


def assert_cluster_exchange_is_fenced(ptx):
    """In the order of the text, from the store that a block shares to the load of the others'."""
    names = {
        "stored": r"bulk\.wait_group",
        "meet": r"\bbar(?:rier)?\.(?:cta\.)?sync",
        "fence": r"fence\.acq_rel\.cluster",
        "arrive": r"mbarrier\.arrive\.shared::cluster",
        "wait": r"mbarrier\.try_wait",
        "proxy": r"fence\.proxy\.async\.global",
        "load": r"cp\.async\.bulk(?:\.tensor\.\dd)?\.shared",
    }
    pattern = "|".join(f"(?P<{name}>{text})" for name, text in names.items())
    steps = " ".join(match.lastgroup for match in re.finditer(pattern, ptx))
    fenced = re.findall("stored (?:meet )+fence arrive wait fence proxy (?:meet )+load", steps)
    assert len(fenced) == steps.count("arrive") > 0, "a cluster's exchange is not fenced"
