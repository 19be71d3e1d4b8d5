"""Reads a norm's vectors."""

import numpy as np

from mla_jax.checkpoint.modules import Module


def read_norm(module: Module, trained: Module | None, *, needs_bias: bool) -> dict[str, np.ndarray]:
    """Its "weight", and any "bias". `trained` has those that an adapter replaces."""
    parts = ["weight"]
    if needs_bias or module.has("bias") or module.has("module.bias"):
        parts.append("bias")
    vectors = {part: _norm_vector(module, part) for part in parts}
    module.expect_nothing_else()
    if trained is not None:
        vectors |= {part: trained.floats(part, module.shape) for part in filter(trained.has, parts)}
        trained.expect_nothing_else()
    return vectors


def _norm_vector(norm: Module, part: str) -> np.ndarray:
    """msmodelslim's export for MindIE wraps a norm, and stores its vectors under both names."""
    stored = list(filter(norm.has, (part, f"module.{part}"))) or [part]
    vector, *copies = (norm.floats(name, norm.shape) for name in stored)
    if any((copy != vector).any() for copy in copies):
        raise ValueError(
            f"{norm.name}.module.{part} differs from {norm.name}.{part}, expected a copy: nothing "
            "says which of them the weights were quantised for"
        )
    return vector
