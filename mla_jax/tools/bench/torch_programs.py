"""PyTorch's counterpart of `runtime/programs.py`: a call, made for several layers in a row."""

from mla_jax.runtime import timing
from mla_jax.runtime.programs import Call
from mla_jax.tools.bench.libraries import Torch
from pallas_kernels.common.types import PyTree


def torch_timer(call: Call, layers: int, ops: Torch) -> timing.Timed:
    """On a GPU the program is a CUDA graph, which takes Python out of it."""
    torch, copies = ops.xp, [ops.load(call.arguments) for _ in range(layers)]

    def run() -> list[PyTree]:
        with torch.inference_mode():
            return [call.function(ops, *arguments) for arguments in copies]

    if ops.device == "cpu":
        return timing.per_step(run, lambda _: None, layers)
    run()  # Libraries must have set themselves up before a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    # A graph holds only addresses, so this function keeps the tensors alive.
    return timing.per_step(
        lambda: (graph.replay(), copies, results), lambda _: torch.cuda.synchronize(), layers
    )
