"""The private names of JAX that only tests need. The packages' own are in `compat.py`."""

import contextlib
import importlib
from unittest import mock

import jax


def forget_failed_callbacks():
    """Every later `effects_barrier` would raise their errors again."""
    jax._src.dispatch.runtime_tokens.clear()


def reset_gpu_interpreter():
    """A kernel that failed leaves its memory and barriers behind."""
    callbacks = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks")
    callbacks.reset_gpu_interpret_mode_state()


@contextlib.contextmanager
def tensor_map_boxes():
    """A set that, on leaving, has the box of each tensor map that Mosaic GPU has made."""
    from jax.experimental.mosaic.gpu import LaunchContext

    boxes, make = set(), LaunchContext._get_tma_desc
    with mock.patch.object(LaunchContext, "_get_tma_desc", autospec=True, side_effect=make) as spy:
        yield boxes
    boxes.update(tuple(call.args[4]) for call in spy.call_args_list)
