"""The driver makes TMA's tensor maps at launch, and aborts on a bad one. No compiler sees that."""

from unittest import mock

from mla_jax.tools.bench.gpu_compiler import compile_for_h100


def compile_with_boxes(op, *arguments, donate=()):
    """The program, and the box of each tensor map in it. Call it through `in_child`."""
    from jax.experimental.mosaic.gpu import LaunchContext

    make = LaunchContext._get_tma_desc
    with mock.patch.object(LaunchContext, "_get_tma_desc", autospec=True, side_effect=make) as spy:
        program = compile_for_h100(op, *arguments, donate=donate)
    return program, {tuple(call.args[4]) for call in spy.call_args_list}
