"""Times each op beside plain JAX, PyTorch and this device's own floor."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mla_jax.bench import plain, timing, workloads
from mla_jax.bench.hardware import Hardware
from mla_jax.bench.workloads import Call
from pallas_kernels.tile_math import dot

CONTENDERS = ("ours", "plain", "torch")
_MOST_SEQUENCES = {"cpu": 8, "other": 128}  # of attention


def run(
    names: Sequence[str], tokens: Sequence[int] | None, with_torch: bool
) -> list[dict[str, Any]]:
    from tqdm import tqdm

    platform = jax.default_backend()
    tokens = tokens or (1, 8, 32, 128, 512, *[4096] * (platform != "cpu"))
    most = _MOST_SEQUENCES.get(platform, _MOST_SEQUENCES["other"])
    cases = [(n, t) for n in names for t in tokens if n not in workloads.ATTENTIONS or t <= most]
    hardware, torch_ops = _measure_device(), _torch_ops(platform) if with_torch else None
    rates = ", ".join(f"{kind} {rate / 1e9:,.0f} Gop/s" for kind, rate in hardware.peak.items())
    device, clock = jax.devices()[0].device_kind, "wall" if platform == "cpu" else "device"
    print(f"JAX {jax.__version__} on {device}: {hardware.bandwidth / 1e9:.0f} GB/s, {rates}")
    print(f"Timed, in ms of {clock} time: the median ± half the interquartile range")
    print(f"{'op':13}{'tokens':>7}{''.join(f'{who:>19}' for who in CONTENDERS)}{'floor':>10}")
    rows = []
    for name, count in tqdm(cases, leave=False, disable=None):
        workload = workloads.make(name, count, "int8", None, real=True)
        times = timing.interleaved(_contenders(workload, torch_ops))
        floor = workload.roofline(hardware)
        cells = [
            f"{t.median * 1e3:10.3f} ±{(t.high - t.low) * 500:7.3f}"
            if (t := times.get(who))
            else f"{'-':>19}"
            for who in CONTENDERS
        ]
        tqdm.write(f"{name:13}{count:7}{''.join(cells)}{floor * 1e3:10.3f}")
        seconds = {who: spread._asdict() for who, spread in times.items()}
        rows.append({"op": name, "tokens": count, "floor_seconds": floor, "seconds": seconds})
    return rows


def _contenders(workload: workloads.Workload, torch_ops: plain.TorchOps | None) -> dict[str, Any]:
    def jitted(call: Call, function: Callable[..., Any]) -> timing.Timed:
        step = _stepper(call, jax.jit(function, donate_argnums=call.donate))
        return functools.partial(timing.jax_time, step)

    base, contenders = workload.plain, {}
    if torch_ops is not None:
        loaded = base._replace(arguments=torch_ops.load(base.arguments))
        timer = timing.cuda_time if torch_ops.device == "cuda" else timing.wall_time
        step = _stepper(loaded, functools.partial(base.function, torch_ops))
        contenders["torch"] = functools.partial(timer, step)
    return contenders | {
        "ours": jitted(workload.ours, workload.ours.function),
        "plain": jitted(base, functools.partial(base.function, plain.JaxOps())),
    }


def _stepper(call: Call, function: Callable[..., Any]) -> Callable[[], Any]:
    """Feeds each call the cache that the last one returned."""
    arguments = list(call.arguments)

    def step() -> Any:
        result = function(*arguments)
        for index in call.donate:
            arguments[index] = result[-1]
        return result

    return step


def _torch_ops(platform: str) -> plain.TorchOps | None:
    if platform == "tpu" or importlib.util.find_spec("torch") is None:
        return None
    ops = plain.TorchOps("cpu" if platform == "cpu" else "cuda")
    return ops if platform == "cpu" or ops.xp.cuda.is_available() else None


def _measure_device() -> Hardware:
    """From a read that no cache can hold, and large matmuls."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    values = jax.random.normal(jax.random.key(0), (size, size))
    jobs: dict[str, Any] = {"read": (jnp.sum, jnp.ones(2**27, jnp.float32))}
    for kind in ("bfloat16", "int8"):
        jobs[kind] = lambda a: dot(a, a), (values * 30).astype(kind)
    times = timing.interleaved(
        {
            name: functools.partial(timing.jax_time, functools.partial(jax.jit(function), array))
            for name, (function, array) in jobs.items()
        }
    )
    peak = {kind: 2 * size**3 / times[kind].median for kind in ("bfloat16", "int8")}
    return Hardware(jobs["read"][1].nbytes / times["read"].median, peak)


def plot(rows: list[dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(row["op"] for row in rows))
    figure = Figure(figsize=(3 * len(names) + 1, 3.4), layout="constrained")
    panels = figure.subplots(1, len(names), squeeze=False, sharey=True)[0]
    for panel, name in zip(panels, names, strict=True):
        own = [row for row in rows if row["op"] == name]
        tokens = [row["tokens"] for row in own]
        for who in (who for who in CONTENDERS if who in own[0]["seconds"]):
            panel.loglog(
                tokens, [row["seconds"][who]["median"] * 1e3 for row in own], "o-", label=who
            )
        panel.loglog(tokens, [row["floor_seconds"] * 1e3 for row in own], "k:", label="floor")
        panel.set(title=name, xlabel="tokens")
        panel.set_xticks(tokens, map(str, tokens))
        panel.set_xticks([], minor=True)
    panels[0].set_ylabel("ms, timed")
    panels[0].legend()
    figure.suptitle(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    figure.savefig(path, dpi=110)
