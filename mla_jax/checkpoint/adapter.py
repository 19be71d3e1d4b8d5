"""A PEFT adapter, which changes some of a checkpoint's modules as they load."""

import dataclasses
import re
from collections.abc import Collection

from mla_jax.checkpoint.adapter_json import LoraSettings
from mla_jax.checkpoint.files import ADAPTER, Files, blaming, open_files, read_json
from mla_jax.checkpoint.formats import StoredProjection, read_projection
from mla_jax.checkpoint.lora import has_lora, read_lora
from mla_jax.checkpoint.modules import Module
from mla_jax.checkpoint.names import LayerNames, is_harmless, is_in_a_layer, with_any_prefix
from mla_jax.checkpoint.quant_config import QuantConfig
from mla_jax.checkpoint.tensors import Tensors
from mla_jax.models.config import Config

_WEIGHTS, _PEFT_PREFIX = "adapter_model.safetensors", "base_model.model."
_PART = re.compile(r"\.(lora_.*|base_layer\..*|weight|bias)$")


def open_adapter(source: object, base: Files) -> "Adapter | None":
    """The one that is named, or else any that lies beside the base weights."""
    if source is not None:
        return Adapter(open_files(source, None, "adapter"))
    return None if base.find_optional(ADAPTER) is None else Adapter(base)


class Adapter:
    def __init__(self, files: Files) -> None:
        if (path := files.find(ADAPTER)) is None:
            raise FileNotFoundError(f"{files} has no {ADAPTER}, expected a PEFT adapter")
        self._path, raw = path, read_json(path)
        with blaming(path):
            self._settings = LoraSettings(raw)
        if files.find(_WEIGHTS) is None:
            if "adapter_model.bin" in files.names():
                raise ValueError(
                    f"{files} has only adapter_model.bin, a pickle that can run code as it loads, "
                    f"expected {_WEIGHTS}: save it with safe_serialization=True"
                )
            raise FileNotFoundError(f"{files} has {ADAPTER}, but no {_WEIGHTS}")
        self._tensors = Tensors(files, _WEIGHTS)
        self._prefix = _PEFT_PREFIX if self._tensors.under(_PEFT_PREFIX) else ""
        self._taken: set[str] = set()
        if not any(map(is_in_a_layer, names := self.under(""))):
            raise ValueError(
                f"{self} has the tensors {names[:2]}, expected some of a layer, such as "
                f"{_PEFT_PREFIX}model.layers.0.self_attn.o_proj.lora_A.weight"
            )

    def __str__(self) -> str:
        return f"the adapter in {self._tensors}"

    def under(self, prefix: str) -> list[str]:
        return self._tensors.under(self._prefix + prefix)

    def changes(self, base: Module) -> bool:
        return any(self.under(f"{name}.") for name in base.spellings)

    def module(self, base: Module) -> Module | None:
        """What it has for that module, under any of its names."""
        name = next((name for name in base.spellings if self.under(f"{name}.")), None)
        if name is None:
            return None
        self._taken.add(name)
        return Module(self._tensors, self._prefix + name, base.shape)

    def apply(
        self, base: Module, stored: StoredProjection, quant_config: QuantConfig
    ) -> StoredProjection:
        if (own := self.module(base)) is None:
            return stored
        if own.has("weight"):  # One of `modules_to_save` was trained whole.
            return read_projection(own, quant_config)
        for part in filter(own.has, ("bias", "base_layer.bias")):
            bias, coding = own.floats(part, base.shape[:1]), stored.coding._replace(sum_bias=None)
            stored = dataclasses.replace(stored, bias=bias, coding=coding)
        if has_lora(own):
            name, settings = own.name.removeprefix(self._prefix), self._settings
            with blaming(self._path):
                settings.check_is_target(name)
                rank, gain = settings.rank(name), settings.gain(name)
            lora = read_lora(own, rank, gain, is_dora=settings.is_dora)
            stored = dataclasses.replace(stored, lora=lora)
        own.expect_nothing_else()
        return stored

    def expect_nothing_else(
        self, names: LayerNames, tables: Collection[str], config: Config
    ) -> None:
        """Once a layer's modules have been taken, no other part of its attention may be changed."""
        taken = tuple(f"{name}." for name in self._taken)
        for attention in names.attention_spellings():
            parts = (
                part for part in self.under(attention) if not (attention + part).startswith(taken)
            )
            if unknown := [part for part in parts if not is_harmless(part, tables, config)]:
                raise ValueError(
                    f"{self} has {unknown} under {attention[:-1]}, expected only changes to the "
                    f"projections and norms of {config.model_type}"
                )

    def check_fits_all_of(self, base: Tensors) -> None:
        """For a reader of any tensor. A tied embedding or head would pass for the other."""
        for module in sorted({_PART.sub("", name) for name in self.under("")}):
            is_stored = any(f"{name}.weight" in base for name in with_any_prefix(module))
            if not is_stored or module.endswith(("embed_tokens", "lm_head")):
                raise ValueError(
                    f"{self} changes {module}, expected only the linear modules and norms that "
                    f"{base} stores under those names: merge it with PEFT's merge_and_unload"
                )
