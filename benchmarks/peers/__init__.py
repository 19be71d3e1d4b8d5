"""The libraries that GPU engines use, from their wheels. Each module has a class `Peer`.

All run the baselines of `mla_jax/tools/bench/plain.py` in a CUDA graph, with their own kernels
wherever they have one. docs/performance.md lists the wheels.
"""
