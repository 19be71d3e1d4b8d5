"""`torch.compile`, which also makes the steps between the other peers' kernels."""

import functools
from collections.abc import Callable

import jax
import torch

from mla_jax.runtime.programs import Call
from mla_jax.tools.bench.torch_peer import Torch

# fp8 activations, and an fp8 q, are each about 4% off. A wrong call is 100% off.
_MOST_ERROR = 0.15


class Peer(Torch):
    def __init__(self, quant: str) -> None:
        super().__init__()
        self.quant = quant

    def step(self, call: Call) -> Callable[..., object]:
        function = functools.partial(call.function, self)
        return torch.compile(function, dynamic=False, fullgraph=True)

    def verify(self, call: Call) -> None:
        """Against PyTorch's own operators, so that no time is given for another computation."""
        eager = Torch()
        runs = [functools.partial(p.step(call), *p.load(call.arguments)) for p in (self, eager)]
        with torch.inference_mode():
            got, want = (run() for run in runs)
        if call.donate:  # Caches differ in their layout.
            got, want = got[0], want[0]  # type: ignore[index]
        for own, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            error = float((own.float() - theirs.float()).norm() / theirs.float().norm())
            if not error < _MOST_ERROR:
                raise RuntimeError(f"its result is {error:.0%} off that of PyTorch's own operators")
