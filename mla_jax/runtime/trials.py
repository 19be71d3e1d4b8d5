"""How `autotune` sees the stages of a call, and makes each run as it says."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from mla_jax.runtime.types import SomeTiling
from mla_jax.runtime.unproved import unproved_in
from mla_jax.runtime.winners import Key
from pallas_kernels.common.device import Device
from pallas_kernels.common.tiling import Tiling
from pallas_kernels.common.types import placeholder

Operands = TypeVar("Operands")
Result = TypeVar("Result")


class Site(NamedTuple):
    """A stage that a kernel can take, with the shapes that it has in one call."""

    key: Key
    shapes: object
    tokens: int
    device: Device
    candidates: Sequence[SomeTiling]  # with the default first
    expects_loss: bool
    is_unproved: bool

    @classmethod
    def of(
        cls,
        stage: str,
        kind: type[Tiling[Operands]],
        operands: Operands,
        tokens: int,
        device: Device,
    ) -> Self:
        shapes = jax.tree.map(lambda leaf: placeholder(leaf.shape, leaf.dtype), operands)
        candidates = kind.candidates(operands, device)
        expects_loss = candidates[0].expected_loss(operands, device) is not None
        is_unproved = bool(unproved_in(operands, candidates[0], device))
        key = Key.of(stage, operands, device)
        return cls(key, shapes, tokens, device, candidates, expects_loss, is_unproved)

    @property
    def defaults_to_xla(self) -> bool:
        """Whether, untuned, it runs on XLA unless the kernel is named."""
        return self.expects_loss or self.is_unproved


class Trial:
    """Runs the stages that have a tiling here with it, and all others on XLA.

    The result of the `blanked` stage is zeroed, which shows whether the call depends on it.
    """

    def __init__(
        self, tilings: Mapping[Key, SomeTiling | None], blanked: Key | None = None
    ) -> None:
        self._tilings, self._blanked = tilings, blanked
        self.sites: dict[Key, Site] = {}  # those that were traced, in order

    def choose(self, site: Site) -> SomeTiling | None:
        self.sites[site.key] = site
        return self._tilings.get(site.key)

    def pass_on(self, key: Key, result: Result) -> Result:
        """Takes the result of a stage that ran on XLA."""
        return jax.tree.map(jnp.zeros_like, result) if key == self._blanked else result


# Its value is part of every jit's cache key, and other threads do not see it.
active_trial = jax.make_user_context(default_value=None)
