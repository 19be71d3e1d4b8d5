"""What a TPU's compiler would be given, at production shapes. Nothing is compiled or run."""

import re

import jax
import pytest
from jax.extend.core import jaxprs_in_params

import mla_jax as mla
from mla_jax.ascend import npu_mla_prolog_v3
from mla_jax.ascend.npu_prolog.cases import mode_options, random_arguments
from mla_jax.runtime.explain import Listener, active_listener
from mla_jax.runtime.unproved import UNPROVED
from mla_jax.tools.cases import with_float_inputs
from pallas_kernels.tpu.placement import physical_order
from tests.chips import CHIPS
from tests.interpret.tpu import fingerprints
from tests.interpret.tpu.fingerprints import kernels_of, trace_for
from tests.shapes import NO_ROPE, V3, V4, batch_shapes, spec, stacked_shapes, weight_shapes
from tests.support import BF16, FP8, SMALL_V3, changed, sampled, targeting

ROWS = "fp8_ds_mla"
PAGES = 4099  # It is a prime, so an array with a multiple of it on some axis comes from the cache.
COMPRESSED = mla.preset("deepseek-v4-compressed")
DENSE = {"mla_preprocess", "mla_attention", "mla_values", "quant_matmul"}
SPARSE = {"mla_preprocess", "cache_write_rows", "mla_values", "quant_matmul"}
PROLOG = {"mla_prolog", "cache_write_rows", "quant_matmul"}
# Each has the kernels that its layer may hold by default.
FAMILIES = {
    "V2-Lite": (mla.preset("deepseek-v2-lite"), DENSE),
    "V3": (V3, DENSE),
    "Kimi K2": (mla.preset("kimi-k2"), DENSE),
    "GLM-4.7-Flash": (mla.preset("glm-4.7-flash"), DENSE),
    "MiniCPM3": (mla.preset("minicpm3"), DENSE),
    "V3.2": (mla.preset("deepseek-v3.2"), SPARSE),
    "GLM-5": (mla.preset("glm-5"), SPARSE),
    "no rope": (NO_ROPE, SPARSE - {"mla_preprocess"}),
    "V4, window": (V4, PROLOG),
    "V4, ratio 4": (COMPRESSED, PROLOG),
    "V4, ratio 128": (changed(COMPRESSED, compress_ratio=128), PROLOG),
    "V4-Pro": (mla.preset("deepseek-v4-pro"), PROLOG),
}
# The weights, the dense and the other models' caches, the tokens, and the stacked layers.
STEPS = [
    ("fp8_block", (FP8, ROWS), 32, 3),
    ("int8", (BF16, BF16), 2048, None),
    (None, (BF16, FP8), 1, None),
    ("fp8", (BF16, ROWS), 512, 3),
]
# These pass an array on as it is. A kernel's aliasing is part of its fingerprint.
CARRIERS = {"jit", "while", "scan", "cond", "custom_jvp_call", "custom_vmap_call", "pallas_call"}
CARRIERS.add("with_memory_space_constraint")  # It holds an array in HBM, where the cache is.


def layer_call(
    config,
    weights,
    dtype,
    tokens,
    layers=None,
    *,
    pages=PAGES,
    page_size=128,
    batch=(8, 256),
    **named,
):
    """With the cache that `init_cache` makes on a TPU."""
    options = dict(num_layers=layers, scale=0.1 if dtype == FP8 else None)
    tables = batch_shapes(*batch)
    if config.model_type == V4.model_type:
        options["window_pages"] = pages
        tables.append(batch_shapes(batch[0], 1024)[0])
    with targeting("TPU v6 lite"):
        cache = jax.eval_shape(lambda: mla.init_cache(config, pages, page_size, dtype, **options))
    if layers:
        weights = stacked_shapes(weights, layers)

    def layer(x, weights, cache, table, kv_lens, cu_q_lens, window_table=None):
        rest = dict(window_table=window_table, layer=layers and 1, **named)
        return mla.attention_layer(x, weights, cache, table, kv_lens, cu_q_lens, **rest)

    return layer, spec((tokens, config.hidden_size), BF16), weights, cache, *tables


def default_layer(family, chip):
    """Each family takes every step, on some chip."""
    (config, allowed), turn = FAMILIES[family], list(FAMILIES).index(family) + CHIPS.index(chip)
    quant, dtypes, tokens, layers = STEPS[turn % len(STEPS)]
    weights, dtype = weight_shapes(config, quant), dtypes[allowed is not DENSE]
    traced, lowered = trace_for(chip, *layer_call(config, weights, dtype, tokens, layers))
    return traced.jaxpr.jaxpr, kernels_of(lowered)


def names_of(kernels):
    return {re.sub(r"_t?\d.*", "", kernel.name) for kernel in kernels}


def equations_in(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name != "pallas_call":
            for inner in jaxprs_in_params(equation.params):
                yield from equations_in(inner)


def of_cache(variables):
    return [v.aval for v in variables if any(n and n % PAGES == 0 for n in v.aval.shape)]


def lies_in_order(array, order=None):
    """Whether a TPU lays the array's axes out in that order, or else as they are listed."""
    if array.ndim == 1:
        return True
    orders = physical_order(array.shape, array.dtype), order or range(array.ndim)
    physical, expected = ([axis for axis in axes if array.shape[axis] > 1] for axes in orders)
    return physical == expected


def copies_of_cache(jaxpr):
    """A gather or a scatter wants its array's axes in order, and XLA copies one that lies apart."""
    for equation in equations_in(jaxpr):
        name = equation.primitive.name
        given, made = of_cache(equation.invars), of_cache(equation.outvars)
        if name in CARRIERS or not given:
            continue
        if name == "transpose":
            order = equation.params["permutation"]
            back = sorted(range(len(order)), key=order.__getitem__)
            is_free = lies_in_order(given[0], order) or lies_in_order(made[0], back)
        elif name == "bitcast_convert_type":
            is_free = given[0].dtype == made[0].dtype
        elif name == "reshape":
            is_free = given[0].shape[-2:] == made[0].shape[-2:]
        else:
            is_free = name in ("gather", "scatter") and lies_in_order(given[0])
        if not is_free:
            yield name, given[0].shape


@pytest.mark.parametrize("family", FAMILIES)
def test_a_default_layer_holds_only_accepted_kernels_and_copies_no_cache(family):
    """On each chip. Where the ledger is of this JAX, it also has each of their operations."""
    _, allowed = FAMILIES[family]
    seen = set()
    for chip in CHIPS:
        jaxpr, kernels = default_layer(family, chip)
        seen |= names_of(kernels)
        assert names_of(kernels) == DENSE if allowed is DENSE else names_of(kernels) <= allowed
        assert [e for e in equations_in(jaxpr) if "callback" in e.primitive.name] == [], chip
        assert list(copies_of_cache(jaxpr)) == [], chip
        if fingerprints.LEDGER.exists():
            used = frozenset().union(*(kernel.operations for kernel in kernels))
            assert used - set(fingerprints.read_ledger()["operations"]) == set(), chip
    assert seen >= allowed - {"cache_write_rows"}


@pytest.mark.parametrize("layout", ["packed", "rows", "transposed", "split", "nz"])
def test_pages_move_in_the_forms_of_copy_pages(layout):
    """Slices and updates of a view in the physical order, inside loops."""
    options = dict(dtype=FP8, scale=0.1, num_layers=3)
    cache = jax.eval_shape(lambda: mla.init_cache(V32, PAGES, layout=layout, **options))
    part, pages = jax.eval_shape(lambda: mla.init_cache(V32, 7, 64, **options)), spec((4,), "int32")

    def forms(op, *arguments):
        jaxpr = trace_for("v6e", op, cache, *arguments)[0].jaxpr.jaxpr
        assert [e for e in equations_in(jaxpr) if "callback" in e.primitive.name] == []
        return set(copies_of_cache(jaxpr))

    accepted = forms(mla.copy_pages, pages, pages)
    assert {name for name, _ in accepted} == {"dynamic_slice", "dynamic_update_slice"}
    assert forms(mla.export_pages, pages) < forms(mla.import_pages, part, pages) == accepted


def test_a_cache_that_would_be_copied_is_noticed():
    def write(cache, rows, slots):
        return mla.write_cache(cache, rows[:, :512], rows[:, 512:], slots, implementation="xla")

    cache = jax.eval_shape(lambda: mla.init_cache(V3, PAGES, layout="rows"))
    traced, _ = trace_for("v6e", write, cache, spec((8, 576), BF16), batch_shapes(8, 1)[1])
    assert list(copies_of_cache(traced.jaxpr.jaxpr)) == [("scatter", (PAGES, 128, 576))]


def test_short_pages_of_fp8_keys_cost_a_copy_of_one_layer_s_scales_alone():
    weights = weight_shapes(COMPRESSED, "fp8_block")
    traced, _ = trace_for("v6e", *layer_call(COMPRESSED, weights, ROWS, 8, 3, page_size=64))
    copied = {
        shape for name, shape in copies_of_cache(traced.jaxpr.jaxpr) if name != "dynamic_slice"
    }
    assert copied and copied <= {(PAGES, 64), (1, PAGES, 64), (1, 64, PAGES)}


@pytest.mark.parametrize("chip", CHIPS)
def test_a_long_page_table_keeps_the_accepted_kernel(chip):
    """256 sequences, at V3's own context. The kernel is the one that 128 of them get."""

    def attention(sequences):
        call = layer_call(V3, weight_shapes(V3, "int8"), BF16, 256, batch=(sequences, 1280))
        kernels = kernels_of(trace_for(chip, *call)[1])
        (found,) = (kernel for kernel in kernels if kernel.name.startswith("mla_attention"))
        return found

    assert attention(256) == attention(128)


V32, PRO = mla.preset("deepseek-v3.2"), mla.preset("deepseek-v4-pro")
SELECTING = {"mla_index_scores", "mla_top_k", "mla_attention_gathered", "mla_attention_masked"}
# These have the unproved variants. Each comes with the kernels that it has by name.
UNPROVED_LAYERS = {
    "V3.2": (V32, "fp8_block", ROWS, 2048, {}, SELECTING),
    "no rope": (NO_ROPE, None, BF16, 32, {"batch": (8, 16)}, DENSE),
    "weights alone": (V3, "alone", BF16, 32, {"page_size": 1, "batch": (1, 262_144)}, DENSE),
    "V4-Pro": (PRO, "int8", ROWS, 32, {}, {"mla_prolog", "mla_attention_window", *SELECTING}),
}


def unproved_layer(name, **named):
    """Pages of one token must come in whole tiles."""
    config, quant, dtype, tokens, options, _ = UNPROVED_LAYERS[name]
    weights = weight_shapes(config, "int8" if quant == "alone" else quant)
    if quant == "alone":
        weights = with_float_inputs(weights)
    return layer_call(config, weights, dtype, tokens, pages=4096, **options, **named)


@sampled(4, name=UNPROVED_LAYERS, chip=CHIPS)
def test_the_unproved_kernels_lower_by_name(name, chip):
    _, lowered = trace_for(chip, *unproved_layer(name, implementation="tpu"))
    assert names_of(kernels_of(lowered)) >= UNPROVED_LAYERS[name][-1]


ASCEND_MODES = [(2, 1), (1, 2)]  # These have the variants that no layer has.


def ascend_prolog(modes, **named):
    given = random_arguments(SMALL_V3, modes, (8,), (2, 128), seed=0)
    options = mode_options(modes[1]) | {"weight_quant_mode": modes[0], "query_norm_flag": True}

    def prolog(given, slots):
        return npu_mla_prolog_v3(**given, cache_index=slots, **options, **named)

    return prolog, given, batch_shapes(8, 1)[1]


@sampled(2, modes=ASCEND_MODES, chip=CHIPS)
def test_ascends_prolog_lowers_by_name(modes, chip):
    _, lowered = trace_for(chip, *ascend_prolog(modes, implementation="tpu"))
    assert "mla_preprocess" in names_of(kernels_of(lowered))


@sampled(2, q_scale=[None, 0.1], chip=CHIPS)
def test_q_in_codes_keeps_the_kernels_of_a_q_in_floats(q_scale, chip):
    _, x, weights, cache, *batch = layer_call(V3, weight_shapes(V3, "int8"), FP8, 32)

    def kernels(**codes):
        def step(x, weights, cache, *batch):
            tables = mla.rope_tables(V3, range(32))
            front = mla.mla_preprocess(x, weights, *tables, cache, range(32), **codes)
            scales = dict(sm_scale=0.1, q_scale=codes.get("q_scale") or front.q_scale)
            return mla.paged_attention(front.q_nope, front.q_rope, front.cache, *batch, **scales)

        with active_listener(listener := Listener()):
            _, lowered = trace_for(chip, step, x, weights, cache, *batch)
        on_xla = {stage.name for stage in listener.stages if stage.implementation == "xla"}
        return kernels_of(lowered), on_xla

    (got, on_xla), (want, before) = kernels(q_dtype=FP8, q_scale=q_scale), kernels()
    assert got == want and names_of(got) == {"mla_preprocess", "mla_attention"}
    assert on_xla - before == {"quantize_q", "widen_q"}


def test_those_calls_have_every_unproved_variant():
    with active_listener(listener := Listener()), targeting("TPU7x"):
        for name in UNPROVED_LAYERS:
            jax.eval_shape(*unproved_layer(name))
        for modes in ASCEND_MODES:
            jax.eval_shape(*ascend_prolog(modes))
    assert {name for stage in listener.stages for name in stage.unproved} == set(UNPROVED)
