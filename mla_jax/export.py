"""Lets `jax.export` serialise programs that take or return our records.

A record's static fields are stored as JSON, with a version. Its name here is part of that format,
and must stay when the class is renamed or moved.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np

from mla_jax.cache.cache import Cache
from mla_jax.layers.attention_layer.result import LayerResult
from mla_jax.layers.plain_attention.op import PlainResult
from mla_jax.models.compressor import CompressorWeights
from mla_jax.models.config import Config
from mla_jax.models.indexer import IndexerWeights
from mla_jax.models.mla import MlaWeights
from mla_jax.models.rope_scaling import RopeScaling
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import SettledOutput
from mla_jax.ops.indexer.op import IndexerResult
from mla_jax.ops.mla_preprocess.result import PreprocessResult
from mla_jax.ops.mla_prolog.op import PrologResult
from mla_jax.ops.paged_attention.op import AttentionResult
from pallas_kernels.common.operands import BlockQuantizer, MxQuantizer, Norm, Projection, Quantizer
from pallas_kernels.mla_preprocess.operands import PreprocessUp
from pallas_kernels.mla_prolog.operands import PrologUp
from pallas_kernels.qkv.operands import DownWeights

VERSION = 1

_RECORDS: dict[str, type] = {
    "AttentionResult": AttentionResult,
    "BlockQuantizer": BlockQuantizer,
    "Cache": Cache,
    "CompressorWeights": CompressorWeights,
    "DownWeights": DownWeights,
    "IndexerResult": IndexerResult,
    "IndexerWeights": IndexerWeights,
    "LayerResult": LayerResult,
    "MlaWeights": MlaWeights,
    "MxQuantizer": MxQuantizer,
    "Norm": Norm,
    "PlainResult": PlainResult,
    "PreprocessResult": PreprocessResult,
    "PreprocessUp": PreprocessUp,
    "Projection": Projection,
    "PrologResult": PrologResult,
    "PrologUp": PrologUp,
    "Quantizer": Quantizer,
    "SettledOutput": SettledOutput,
    "V4Weights": V4Weights,
}
_SETTINGS: dict[str, type] = {"Config": Config, "RopeScaling": RopeScaling}


def register_records() -> None:
    for name, kind in _RECORDS.items():
        jax.export.register_pytree_node_serialization(
            kind,
            serialized_name=f"mla_jax.{name}",
            serialize_auxdata=serialize,
            deserialize_auxdata=deserialize,
        )


def serialize(static_fields: tuple[object, ...]) -> bytes:
    return json.dumps({"version": VERSION, "fields": static_fields}, default=_to_json).encode()


def deserialize(stored: bytes) -> object:
    document = json.loads(stored)
    if document["version"] != VERSION:
        raise ValueError(
            f"the program holds mla_jax records of version {document['version']}, expected "
            f"{VERSION}: upgrade mla_jax"
        )
    return _from_json(document["fields"])


def _to_json(value: object) -> object:
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, np.generic):
        return value.item()
    return {type(value).__name__: vars(value)}


def _from_json(value: object) -> object:
    """Static fields must hash, so lists become tuples."""
    if isinstance(value, list):
        return tuple(map(_from_json, value))
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "dtype":
        return jnp.dtype(content)
    return _SETTINGS[kind](**{name: _from_json(field) for name, field in content.items()})
