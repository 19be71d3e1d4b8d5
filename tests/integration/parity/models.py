"""Small transformers models with random weights, their norms included."""

import copy

import numpy as np
import torch
import transformers

import mla_jax as mla

HIDDEN = 96
_COMMON = dict(
    vocab_size=128,
    hidden_size=HIDDEN,
    num_hidden_layers=2,
    num_attention_heads=4,
    q_lora_rank=48,
    max_position_embeddings=256,
    pad_token_id=None,
    bos_token_id=None,
    eos_token_id=None,
)
_ABSORBED = dict(
    num_key_value_heads=4,
    kv_lora_rank=32,
    qk_nope_head_dim=32,
    qk_rope_head_dim=16,
    v_head_dim=24,
    intermediate_size=64,
)
_EXPERTS = dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
_GROUPED = _EXPERTS | dict(n_group=1, topk_group=1, first_k_dense_replace=1)
# Unless a test overrides this top k, its contexts are shorter, and sparse attention is dense.
_SPARSE = _GROUPED | dict(index_topk=512, index_head_dim=32, index_n_heads=2)
_YARN = dict(rope_type="yarn", rope_theta=1e4, factor=16.0, original_max_position_embeddings=16)
_FACTORS = np.linspace(1, 9, 8).tolist()

ABSORBED = {
    "deepseek_v2": _GROUPED
    | dict(q_lora_rank=None, rope_parameters=_YARN | dict(mscale=0.707, mscale_all_dim=0.707)),
    "deepseek_v3": _GROUPED | dict(rope_parameters=_YARN | dict(mscale=1.2, mscale_all_dim=0.8)),
    "deepseek_v32": _SPARSE | dict(rope_parameters=_YARN | dict(mscale=1.0, mscale_all_dim=1.0)),
    "glm4_moe_lite": _EXPERTS | dict(attention_bias=True, rope_interleave=False),
    "glm_moe_dsa": _SPARSE,
    "minicpm3": dict(
        rope_parameters=dict(
            rope_type="longrope",
            rope_theta=1e4,
            original_max_position_embeddings=32,
            short_factor=_FACTORS,
            long_factor=_FACTORS,
        )
    ),
    "youtu": {},
}
_SCALED_YARN = _YARN | dict(mscale=1.2, mscale_all_dim=0.8)
_HYBRID = dict(
    num_hidden_layers=4,
    layer_types=["linear_attention", "full_attention", "full_attention", "linear_attention"],
    mlp_layer_types=["dense"] * 4,
)
_LINEAR = dict(linear_head_dim=8, linear_num_heads=4)
_HY4 = _SPARSE | dict(indexer_types=["full", "shared"], attention_bias=True)
# examples/generate.py does not have the rest of these models.
OTHERS = {
    "axk1": _GROUPED | dict(rope_parameters=_SCALED_YARN, rope_interleave=False),
    "axk2": _SPARSE | dict(rope_parameters=_SCALED_YARN, attention_bias=True),
    "bailing_hybrid": _HYBRID
    | dict(head_dim=8, q_lora_rank=None, rope_parameters=_SCALED_YARN, attention_bias=True),
    "glm5_next_text": _SPARSE
    | _HYBRID
    | _LINEAR
    | dict(qk_rope_head_dim=0, index_kpool=4, indexer_types=["full", "full", "shared", "full"]),
    "hy_v4": _HY4 | dict(rope_parameters=_SCALED_YARN),
    "hy_v4_vl_text": _HY4
    | dict(rope_parameters=dict(rope_type="default", rope_theta=1e3, mrope_section=[4, 2, 2])),
    "kimi_linear": _HYBRID | _LINEAR | dict(q_lora_rank=None),
    "longcat_flash": dict(
        num_hidden_layers=4,
        head_dim=16,
        rope_parameters=_SCALED_YARN,
        ffn_hidden_size=32,
        expert_ffn_hidden_size=16,
        n_routed_experts=4,
        zero_expert_num=2,
        moe_topk=2,
    ),
    "mistral4": _GROUPED | dict(rope_parameters=_SCALED_YARN | dict(llama_4_scaling_beta=0.5)),
    "sarvam_mla": _GROUPED | dict(q_lora_rank=None, rope_parameters=_SCALED_YARN),
}
_V4 = _EXPERTS | dict(
    head_dim=64,
    qk_rope_head_dim=16,
    o_groups=2,
    o_lora_rank=16,
    index_head_dim=32,
    index_n_heads=2,
    rms_norm_eps=1e-2,
    layer_types=["sliding_attention", "heavily_compressed_attention"],
    rope_parameters=_YARN,
)


def build(model_type, **overrides):
    own = _V4 if model_type == "deepseek_v4" else _ABSORBED | (ABSORBED | OTHERS)[model_type]
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(_COMMON | own | overrides)
    )
    torch.manual_seed(0)
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    model = kind.from_config(config, attn_implementation="eager")
    for name, parameter in model.requires_grad_(False).named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)
        elif "self_attn" in name or "embed" in name:
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
    return model.eval()


def mla_modules(model):
    """By their layers' numbers."""
    return {own.layer_idx: own for own in model.modules() if hasattr(own, "kv_b_proj")}


def record_mla(model, tokens):
    """Runs the model, and gives what each of those modules saw, gave and selected, as tensors."""
    records = {layer: {} for layer in mla_modules(model)}

    def keep(module, args, kwargs, output):
        x = args[0] if args else kwargs["hidden_states"]
        records[module.layer_idx].update(x=x, out=output[0], probabilities=output[1])

    def keep_selection(indexer, args, indices):
        records[indexer.layer_idx]["indices"] = indices[0]

    for module in mla_modules(model).values():
        module.register_forward_hook(keep, with_kwargs=True)
        if getattr(module, "indexer", None) is not None:
            module.indexer.register_forward_hook(keep_selection)
    model.base_model(input_ids=torch.arange(tokens)[None], use_cache=False)
    return records


def attention_call(model, layer, positions, record):
    """Runs the model. `record` gets what the layer's attention saw and gave."""
    module = model.model.layers[layer].self_attn

    def keep(_, args, kwargs, output):
        x = args[0] if args else kwargs["hidden_states"]
        record.update(x=x[0].float().numpy(), out=output[0][0].float().numpy())

    handle = module.register_forward_hook(keep, with_kwargs=True)
    model.model(
        input_ids=torch.arange(len(positions))[None],
        position_ids=torch.tensor(positions)[None],
        attention_mask=torch.ones(1, len(positions), dtype=torch.long),
    )
    handle.remove()
    return record


def queries_and_keys(model, layer, positions, monkeypatch):
    """With x and the softmax scale, as the layer hands them to its attention function."""
    module, record = model.model.layers[layer].self_attn, {}
    source = __import__(type(module).__module__, fromlist=["eager_attention_forward"])
    attend = source.eager_attention_forward

    def spy(caller, q, k, *args, **kwargs):
        if caller is module:
            record.update(q=q[0].numpy(), k=k[0].numpy(), scale=kwargs["scaling"])
        return attend(caller, q, k, *args, **kwargs)

    monkeypatch.setattr(source, "eager_attention_forward", spy)
    return attention_call(model, layer, positions, record)


def our_scores(weights, x, positions):
    """`[heads, queries, keys]`, with the keys read back from a cache."""
    config, slots = weights.config, np.arange(len(x))[::-1]
    cache = mla.init_cache(config, 1, dtype=np.float32)
    out = mla.mla_preprocess(x, weights, *mla.rope_tables(config, positions), cache, slots)
    latent, k_rope = mla.read_cache(out.cache, slots)
    return (out.q_nope @ latent.T + out.q_rope @ k_rope.T).swapaxes(0, 1) * config.softmax_scale
