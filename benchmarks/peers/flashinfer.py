"""FlashInfer's MLA decode, and its RoPE and paged write behind DeepGEMM's products."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import flashinfer
import torch
from flashinfer.jit import gen_batch_mla_module
from flashinfer.jit.page import gen_page_module
from flashinfer.jit.rope import gen_rope_module
from torch import Tensor

from benchmarks.peers import deep_gemm
from mla_jax.runtime.programs import Call
from mla_jax.tools.bench import plain
from mla_jax.tools.cases import PAGE_SIZE

_WORKSPACE_BYTES = 128 * 2**20


def build() -> None:
    """Compiles its kernels into its own cache, ahead of their first call."""
    floats = torch.bfloat16
    attention = gen_batch_mla_module("fa3", floats, floats, floats, torch.int32, 512, 64, False)
    with ThreadPoolExecutor() as pool:
        for module in (attention, gen_rope_module(), gen_page_module()):
            pool.submit(module.build, verbose=False)


class Peer(deep_gemm.Peer):
    def step(self, call: Call) -> Callable[..., object]:
        assert isinstance(call.function, functools.partial)
        steps: dict[object, Callable[..., Callable[..., object]]]
        steps = {plain.qkv: self._preprocess, plain.decode_attention: self._attention}
        return steps[call.function.func](*self.load(call.arguments), **call.function.keywords)

    def _attention(
        self,
        q_nope: Tensor,
        q_rope: Tensor,
        pages: Tensor,
        page_table: Tensor,
        kv_lens: Tensor,
        *,
        cache_dtype: str,
        sm_scale: float,
    ) -> Callable[..., Tensor]:
        """It plans on the host, once a step, which is not timed."""
        (sequences, heads, latent), dtype = q_nope.shape, q_nope.dtype
        if cache_dtype != self.floats:
            raise NotImplementedError("on Hopper its MLA decode takes no 8-bit cache")
        workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
        bounds = self.count(sequences + 1).int()
        batch = bounds, bounds * page_table.shape[1], page_table.flatten(), kv_lens
        sizes = heads, latent, q_rope.shape[2], pages.shape[1]
        wrapper.plan(*batch, *sizes, False, sm_scale, dtype, dtype)

        def attend(q_nope: Tensor, q_rope: Tensor, pages: Tensor, *_: Tensor) -> Tensor:
            rows = pages.view(dtype)
            return wrapper.run(q_nope, q_rope, rows[..., :latent], rows[..., latent:])

        return attend

    def _preprocess(
        self,
        x: Tensor,
        weights: plain.PlainWeights,
        cos: Tensor,
        sin: Tensor,
        cache: Tensor,
        slots: Tensor,
        *,
        cache_dtype: str,
    ) -> Callable[..., object]:
        """Its fused RoPE and write are for an fp8 cache, and give an fp8 q. Others take two."""
        half, num_pages = cos.shape[1] // 2, len(cache) // PAGE_SIZE
        tables, rows = torch.cat([cos[:, :half], sin[:, :half]], 1), self.count(len(x)).int()
        # It finds a slot by a sequence's pages, so one sequence has them all.
        pages, sequences = self.count(num_pages).int(), torch.zeros_like(slots)
        bounds = self.count(2).int() * num_pages
        last_page = torch.full_like(bounds[:1], PAGE_SIZE)
        project = torch.compile(self._project, dynamic=False, fullgraph=True)

        def preprocess(
            x: Tensor, weights: plain.PlainWeights, _cos: Tensor, _sin: Tensor, *written: Tensor
        ) -> tuple[tuple[Tensor, Tensor], Tensor]:
            (cache, slots), (q_nope, q_rope, latent, k_rope) = written, project(x, weights)
            stored = self.view(cache, cache_dtype).reshape(num_pages, PAGE_SIZE, -1)
            fields = stored[..., : latent.shape[1]], stored[..., latent.shape[1] :]
            if cache_dtype == self.floats:
                flashinfer.rope.apply_rope_with_cos_sin_cache_inplace(
                    rows, q_rope.flatten(1), k_rope, 2 * half, tables
                )
                flashinfer.page.append_paged_mla_kv_cache(
                    latent, k_rope, sequences, slots, *fields, pages, bounds, last_page
                )
                return (q_nope, q_rope), cache
            q_rope, q_nope = flashinfer.rope.rope_quantize_fp8_append_paged_kv_cache(
                *(q_rope, k_rope, q_nope, latent, None, tables, rows),
                *(fields, pages, bounds, sequences, slots),
                quant_scale_kv=1 / plain.CACHE_SCALE,
                page_size=PAGE_SIZE,
                enable_pdl=True,
            )
            return (q_nope, q_rope), cache

        return preprocess

    def _project(self, x: Tensor, weights: plain.PlainWeights) -> tuple[Tensor, ...]:
        """All ahead of RoPE: absorbed q, q's rope channels, the latent and the rope key."""
        if weights.absorb is None:
            raise NotImplementedError("its paged write takes only V3's rows")
        rank, (heads, nope, width) = len(weights.q_gamma), weights.absorb.shape
        down = self.linear(x, weights.down)
        q = plain.matmul(self, self.rms_norm(down[:, :rank]) * weights.q_gamma, weights.up)
        by_head = q[:, : heads * nope].reshape(len(x), heads, nope).swapaxes(0, 1)
        latent = self.rms_norm(down[:, rank : rank + width]) * weights.kv_gamma
        return (
            torch.bmm(by_head, weights.absorb).swapaxes(0, 1),
            q[:, heads * nope :].reshape(len(x), heads, -1),
            self.cast(latent, self.floats),
            self.cast(down[:, rank + width :], self.floats),
        )
