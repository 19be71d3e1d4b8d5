"""Stages: the steps of an op, each of which runs on a backend of its own."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from mla_jax.runtime import winners
from mla_jax.runtime.explain import StageChoice, active_listener
from mla_jax.runtime.lowering import kernel_where_it_lowers
from mla_jax.runtime.partitioning import is_split_by_name, with_all_axes_manual
from mla_jax.runtime.target import Target
from mla_jax.runtime.transforms import without_vmap
from mla_jax.runtime.trials import Site, active_trial
from mla_jax.runtime.types import SomeTiling
from mla_jax.runtime.unproved import unproved_in
from pallas_kernels.common.device import Device, Unsupported, gpu_device, interpreter, tpu_device
from pallas_kernels.common.tiling import Tiling

Operands = TypeVar("Operands")
Result = TypeVar("Result")

# Its value is part of every jit's cache key, so a program is traced again when it changes.
_chosen_tilings = jax.make_user_context(default_value=())


class Request(NamedTuple):
    """The two keywords that every op takes."""

    implementation: str | None
    interpret: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(Generic[Operands, Result]):
    """One step: its XLA form, and its kernels if it has any. All give the same result."""

    name: str
    count_tokens: Callable[[Operands], int]
    xla: Callable[[Operands, Target], Result]
    # This is the checked entry of its folder in `pallas_kernels`, which takes any of `tilings`.
    kernel: Callable[[Operands, Any, Device], Result] | None = None
    tilings: Mapping[str, type[Tiling[Operands]]] = dataclasses.field(default_factory=dict)
    # Where a kernel may do the next stage's work too, this does that work on `xla`'s result.
    finish_fused: Callable[[Operands, Result, Target], Result] | None = None
    # These platforms need no kernel, for the reason given. Naming one of them is no error.
    left_to_xla: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Where the XLA form would copy the cache, this says which array, and the cure.
    copy_warning: Callable[[Operands, Target], str | None] | None = None

    def plan(self, operands: Operands, device: Device) -> Tiling[Operands]:
        """Reads only shapes and dtypes. Raises `Unsupported` if no kernel takes them."""
        if device.platform not in self.tilings:
            if self.tilings:
                raise Unsupported(f"{self.name} has no {device.platform.upper()} kernel")
            raise Unsupported(f"{self.name} has no kernel, and always runs on XLA")
        kind = self.tilings[device.platform]
        chosen = dict(_chosen_tilings.value).get(self.name)
        if not isinstance(chosen, kind):
            return kind.default(operands, device)
        chosen.check(operands, device)
        return chosen

    def stand_in(self, operands: Operands, target: Target, like: Result) -> Result:
        """The XLA form, in the place of a kernel whose result is `like`."""
        result = self.xla(operands, target)
        is_alike = len({jax.tree.structure(result), jax.tree.structure(like)}) == 1
        if self.finish_fused is None or is_alike:
            return result
        return self.finish_fused(operands, result, target)


def use_tilings(tilings: Mapping[str, SomeTiling]) -> AbstractContextManager[None]:
    """Within this, the stages that it names run with these tilings, and not their defaults."""
    return _chosen_tilings(tuple(tilings.items()))


@dataclasses.dataclass(frozen=True)
class Dispatcher:
    """Runs the stages of one call, as it is traced."""

    request: Request
    target: Target

    @property
    def platform(self) -> str:
        """Whose costs to plan by. An interpreter stands in for its device."""
        named = self.request.implementation
        return named if named is not None and named != "xla" else self.target.platform

    def run(self, stage: Stage[Operands, Result], operands: Operands) -> Result:
        choice, device = self._choose(stage, operands)
        if (listener := active_listener.value) is not None:
            if device is not None:
                candidates = tuple(stage.tilings[device.platform].candidates(operands, device))
                choice = dataclasses.replace(choice, candidates=candidates)
            listener.stages.append(choice)
        if stage.kernel is not None and device is not None:
            return self._launch(stage, without_vmap(operands), choice.tiling, device)
        if choice.is_fallback and stage.copy_warning is not None:
            warning = stage.copy_warning(operands, self.target)
            if warning is not None:
                _warn_once(f"{stage.name} runs on XLA, since {choice.reason}. {warning}.")
        result = stage.xla(operands, self.target)
        if choice.is_tuned and (trial := active_trial.value) is not None:
            key = winners.Key.of(stage.name, operands, self._kernel_device())
            return trial.pass_on(key, result)
        return result

    def has_kernel(self, stage: Stage[Operands, Result], shapes: Operands) -> bool:
        """Whether a kernel could take such operands, whatever tuning says of it."""
        if self.request.implementation == "xla":
            return False
        try:
            stage.plan(shapes, self._kernel_device())
        except Unsupported:
            return False
        return True

    def tiling_of(self, stage: Stage[Operands, Result], shapes: Operands) -> SomeTiling | None:
        """What such operands would run with. None is XLA."""
        return self._choose(stage, shapes)[0].tiling if self.has_kernel(stage, shapes) else None

    def holds_back(self, stage: Stage[Operands, Result], shapes: Operands) -> bool:
        """Whether such operands would go to XLA, though an unproved kernel could take them."""
        # `autotune` must meet the kernel to prove it.
        if self.request.implementation is not None or active_trial.value is not None:
            return False
        return bool(self._choose(stage, shapes)[0].unproved)

    def _launch(
        self,
        stage: Stage[Operands, Result],
        operands: Operands,
        tiling: SomeTiling | None,
        device: Device,
    ) -> Result:
        def kernel(operands: Operands) -> Result:
            assert stage.kernel is not None
            return stage.kernel(operands, tiling, device)

        if device.interpret:
            return kernel(operands)
        if self.target.is_assumed and self.request.implementation is None:
            return kernel_where_it_lowers(kernel, stage.stand_in, operands, self.target)
        if device.platform == "tpu":
            return with_all_axes_manual(kernel, operands)
        return kernel(operands)

    def _choose(
        self, stage: Stage[Operands, Result], operands: Operands
    ) -> tuple[StageChoice, Device | None]:
        """The device is None for XLA."""
        named = self.request.implementation
        if named == "xla":
            return StageChoice(stage.name, "xla", "it was asked for"), None
        try:
            device = self._kernel_device()
            if device.platform in stage.left_to_xla:
                return StageChoice(stage.name, "xla", stage.left_to_xla[device.platform]), None
            if stage.kernel is not None and stage.count_tokens(operands) == 0:
                return StageChoice(stage.name, "xla", "an empty batch launches no kernel"), None
            if is_split_by_name(operands):
                raise Unsupported("an operand is sharded over an explicit axis outside a shard_map")
            tiling = stage.plan(operands, device)
            unproved = unproved_in(operands, tiling, device) if named is None else ()
            if (tuned := self._tuned_choice(stage, operands, device)) is not None:
                if tuned.tiling is None:
                    return dataclasses.replace(tuned, unproved=unproved), None
                return tuned, device
            if unproved:
                return _held_back(stage.name, unproved, device), None
            if named is None and (loss := tiling.expected_loss(operands, device)) is not None:
                raise Unsupported(f"XLA is expected to be faster: {loss}")
        except Unsupported as reason:
            if named is not None:
                raise ValueError(
                    f'implementation="{named}" cannot run: {reason}. '
                    f"With None, {stage.name} runs on XLA"
                ) from None
            return StageChoice(stage.name, "xla", str(reason), is_fallback=True), None
        reason_to_run = f"the kernel takes these arguments, {_where(device)}"
        return StageChoice(stage.name, device.platform, reason_to_run, tiling), device

    def _tuned_choice(
        self, stage: Stage[Operands, Result], operands: Operands, device: Device
    ) -> StageChoice | None:
        """What `autotune` is trying, or else what it found, unless `use_tilings` overrules that."""
        kind = stage.tilings[device.platform]
        if (trial := active_trial.value) is not None:
            site = Site.of(stage.name, kind, operands, stage.count_tokens(operands), device)
            tiling, has_won = trial.choose(site), True
        else:
            if isinstance(dict(_chosen_tilings.value).get(stage.name), kind):
                return None
            if (winner := winners.find(stage.name, kind, operands, device)) is None:
                return None
            is_named = self.request.implementation is not None
            tiling, has_won = winner.choose(is_named=is_named), not winner.prefers_xla
            if is_named and tiling is None:
                raise Unsupported(
                    f"autotune dropped every tiling of {stage.name} for these shapes, as failing "
                    "or wrong"
                )
        if tiling is None:
            reason = f"it was tuned {_where(device)}, and XLA won"
            return StageChoice(stage.name, "xla", reason, is_tuned=True)
        verdict = (
            "this tiling won" if has_won else "of the tilings this one won, but XLA was faster"
        )
        reason = f"it was tuned {_where(device)}, and {verdict}"
        return StageChoice(stage.name, device.platform, reason, tiling, is_tuned=True)

    def _kernel_device(self) -> Device:
        target = self.target
        platform = self.request.implementation or ("gpu" if target.platform == "gpu" else "tpu")
        if target.is_partitioned:
            raise Unsupported("the operands are sharded outside a shard_map, and kernels cannot be")
        if self.request.interpret:
            return interpreter(platform)
        if target.platform != platform:
            raise Unsupported(
                f"the target is {target.device_kind}, where {platform.upper()} kernels run only "
                "with interpret=True"
            )
        if platform == "gpu":
            return gpu_device(target.device_kind, target.cores, target.capability)
        return tpu_device(target.device_kind)


def _held_back(stage: str, unproved: tuple[str, ...], device: Device) -> StageChoice:
    lack = "no TPU compiler has accepted" if device.platform == "tpu" else "nobody has timed"
    reason = (
        f"{lack} the kernel for {unproved[0]}, so it runs only with "
        f'implementation="{device.platform}" or after autotune'
    )
    return StageChoice(stage, "xla", reason, is_fallback=True, unproved=unproved)


def _where(device: Device) -> str:
    return "in the interpreter" if device.interpret else f"on {device.kind}"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
