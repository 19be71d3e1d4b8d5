"""The Ascend operators in NumPy, on their own packed arguments. It uses nothing of mla_jax."""

import numpy as np

from tests.support import BF16, F16, F32

SMALL = {"hidden": 256, "rank": 128, "latent": 128, "nope": 32, "rope": 32}
FULL = {"hidden": 7168, "rank": 1536, "latent": 512, "nope": 128, "rope": 64}


def to_nz(matrix):
    """[K, N] to [1, K/C0, N, C0]."""
    c0 = 32 // matrix.itemsize if matrix.itemsize == 1 else 16
    return np.stack([matrix[k : k + c0].T for k in range(0, len(matrix), c0)])[None]


def from_nz(nz):
    return np.concatenate([block.T for block in nz[0]])


def to_int64_scale(scale):
    return scale.view(np.uint32).astype(np.int64) | (1 << 46)


def cache_shapes(mode, blocks, latent, rope):
    return {
        "kvcache": [(blocks, 128, 1, latent + rope), (blocks, 128, 1, rope)],
        "krope_ctkv": [(blocks, 128, 1, latent), (blocks, 128, 1, rope)],
        "nzcache": [(blocks, latent // 16, 128, 16), (blocks, rope // 16, 128, 16)],
        "int8_nzcache": [(blocks, latent // 32, 128, 32), (blocks, rope // 16, 128, 16)],
    }[mode]


def preprocess_arguments(tokens, heads, dtype, cache_mode, quant_mode, sizes=SMALL, seed=0):
    """Values of the size that a calibrated model has."""
    rng = np.random.default_rng(seed)
    hidden, rank, latent, nope, rope = sizes.values()

    def normal(*shape, mean=0, deviation=1):
        return (mean + deviation * rng.standard_normal(shape, F32)).astype(dtype)

    def stage(index, fan_in, fan_out):
        scale = rng.uniform(0.5, 1.5, fan_out).astype(F32) / F32.type(74 * fan_in**0.5)
        matrix = rng.integers(-128, 128, (fan_in, fan_out), np.int8)
        if quant_mode == "no_quant":
            matrix = (matrix * scale).astype(dtype)
        elif quant_mode == "per_tensor_quant_asymm":
            scale = to_int64_scale(scale / 32) if dtype == F16 else scale / 32
        return {
            ("wdqkv", "wuq")[index]: to_nz(matrix),
            f"de_scale{index}": scale,
            f"quant_scale{index}": np.array([0.031 + 0.003 * index], dtype),
            f"quant_offset{index}": np.array([4 - 9 * index], np.int8),
            f"bias{index}": rng.integers(-9000, 9000, fan_out, np.int32),
        }

    kv_shape, rope_shape = cache_shapes(cache_mode, 2, latent, rope)
    kv_cache = normal(*kv_shape, deviation=9)
    return {
        "hidden_states": normal(tokens, hidden),
        **stage(0, hidden, latent + rope + rank),
        **stage(1, rank, heads * (nope + rope)),
        "gamma1": normal(rank, mean=1, deviation=0.1),
        "beta1": normal(rank, deviation=0.2),
        "gamma2": normal(latent, mean=1, deviation=0.1),
        "cos": normal(tokens, rope),
        "sin": normal(tokens, rope),
        "wuk": normal(heads, nope, latent, deviation=nope**-0.5),
        "kv_cache": kv_cache.astype(np.int8) if cache_mode == "int8_nzcache" else kv_cache,
        "kv_cache_rope": normal(*rope_shape),
        "slot_mapping": rng.permutation(256)[:tokens].astype(np.int32),
        "ctkv_scale": np.array([0.03], dtype),
        "q_nope_scale": rng.uniform(20, 40, heads).astype(dtype),
        "cache_mode": cache_mode,
        "quant_mode": quant_mode,
    }


def rms(values):
    return (values / np.sqrt(np.mean(values.astype(float) ** 2, -1, keepdims=True) + 1e-6)).astype(
        F32
    )


def int8(values):
    return np.rint(np.clip(values, -200, 200).astype(F16).clip(-128, 127)).astype(np.int8)


def preprocess(arguments):
    """q_nope, q_rope, k, k_rope and inner_out."""
    dtype, mode = arguments["hidden_states"].dtype, arguments["quant_mode"]
    a = {
        k: v.astype(F32) if getattr(v, "dtype", 0) in (BF16, F16) else v
        for k, v in arguments.items()
    }

    def linear(values, name, index):
        matrix, scale = from_nz(a[name]).astype(float), a[f"de_scale{index}"]
        if scale.dtype == np.int64:
            scale = (scale % 2**32 // 2**13 * 2**13).astype(np.uint32).view(F32)
        if mode == "no_quant":
            result = values.astype(dtype).astype(float) @ matrix
        elif mode == "per_token_quant_symm":
            step = np.abs(values).max(1, keepdims=True) / F32.type(127)
            result = (int8(values * (1 / step)) @ matrix).astype(F32) * scale * step
        else:
            codes = int8(values * (1 / a[f"quant_scale{index}"]) + a[f"quant_offset{index}"])
            result = (codes @ matrix + a[f"bias{index}"]).astype(F32) * scale
        return result.astype(F32).astype(dtype).astype(F32)

    def rope(values):
        low, high = np.split(values, 2, -1)
        turned = np.concatenate([-high, low], -1)
        return (values * a["cos"][:, None] + turned * a["sin"][:, None]).astype(dtype)

    x, (heads, nope, latent) = a["hidden_states"], a["wuk"].shape
    if "gamma0" in a:
        x = rms(x) * a["gamma0"] + a["beta0"]
    k, k_rope, cq = np.split(linear(x, "wdqkv", 0), [latent, latent + a["cos"].shape[1]], 1)
    c = rms(cq) * a["gamma1"] + (0 if mode == "no_quant" else a["beta1"])
    z = linear(c, "wuq", 1).reshape(len(x), heads, -1)
    q_nope = (
        (z[..., :nope].swapaxes(0, 1).astype(float) @ a["wuk"])
        .swapaxes(0, 1)
        .astype(F32)
        .astype(dtype)
    )
    k = rms(k) * a["gamma2"]
    if a["cache_mode"] == "int8_nzcache":
        q_nope, k = (
            int8(q_nope.astype(F32) * a["q_nope_scale"][:, None]),
            int8(k * (1 / a["ctkv_scale"])),
        )
    return (
        q_nope,
        rope(z[..., nope:]),
        k.astype(q_nope.dtype),
        rope(k_rope[:, None])[:, 0],
        c.astype(dtype),
    )


def prolog(x, wq_a, wq_b, wkv, cos, sin, gamma_cq, gamma_ckv, wq_b_scale, codes):
    """q from the given codes, kv, the unrounded codes, and their scale."""
    x, wq_a, wkv, cos, sin, gamma_cq, gamma_ckv = (
        v.astype(F32) for v in (x, wq_a, wkv, cos, sin, gamma_cq, gamma_ckv)
    )

    def finish(values):
        values = values.astype(BF16).astype(F32)
        tail = values[..., -cos.shape[1] :]
        turned = np.stack([-tail[..., 1::2], tail[..., ::2]], -1).reshape(tail.shape)
        tail[...] = tail * cos[:, None] + turned * sin[:, None]
        return values.astype(BF16)

    c = rms(x.astype(float) @ wq_a) * gamma_cq
    multiplier = 127 / np.abs(c).max(1, keepdims=True)
    q = codes.astype(F32) @ wq_b.astype(F32) / multiplier * wq_b_scale.ravel()
    kv = rms(x.astype(float) @ wkv) * gamma_ckv
    q = finish(rms(q.reshape(len(x), -1, kv.shape[1])))
    return q, finish(kv[:, None])[:, 0], c * multiplier, 1 / multiplier
