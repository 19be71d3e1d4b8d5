"""`check`, and then every op beside its peers, in under 25 minutes of an H100 with 16 cores."""

import argparse
import functools
import importlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import contest
from benchmarks.contest import Contender, Heat, Result, Row
from mla_jax.tools.options import save
from mla_jax.tools.workers import Worker

OURS = Contender("ours", contest.prepare_ours, is_profiled=True)
PLAIN = Contender("plain", contest.prepare_plain)
INDUCTOR, DEEP_GEMM, FLASHINFER, CUDNN = (
    Contender(name, functools.partial(contest.prepare_peer, name))
    for name in ("inductor", "deep_gemm", "flashinfer", "cudnn")
)
_TOKENS = 1, 32, 512, 4096
_SEQUENCES, _PROMPT, _LONG_CONTEXT = 64, 4096, 131_072
_SCALED = "fp8_ds_mla"


def _front(op: str, quant: str, *peers: Contender, cache: str = "bfloat16") -> Heat:
    return Heat([Row(op, tokens, quant, cache) for tokens in _TOKENS], [OURS, *peers])


def _decodes(ops: Sequence[str], cache: str, *peers: Contender, context: int | None = None) -> Heat:
    return Heat([Row(op, _SEQUENCES, cache=cache, context=context) for op in ops], [OURS, *peers])


def _layers() -> Iterator[Heat]:
    yield _decodes(["layer", "layer-16"], "bfloat16", PLAIN)
    yield _decodes(["sparse-layer"], _SCALED, PLAIN)
    for ratio in (0, 4, 128):
        yield _decodes([f"v4-layer-{ratio}"], "bfloat16", PLAIN, context=_LONG_CONTEXT)
        yield _decodes([f"v4-layer-{ratio}"], _SCALED, context=_LONG_CONTEXT)


# The heats of a round compile together.
ROUNDS = {
    "preprocess": [
        _front("v3", "fp8_block", PLAIN, INDUCTOR, DEEP_GEMM, FLASHINFER),
        _front("v3", "fp8_block_w8a8"),
        _front("v3", "int8", PLAIN, INDUCTOR, FLASHINFER),
        _front("v3-q-fp8", "fp8_block_w8a8", FLASHINFER, cache="fp8"),
        _front("v4", "fp8_block", PLAIN, INDUCTOR, DEEP_GEMM),
        _front("v4", "fp8_block_w8a8"),
        _front("v4", "int8", PLAIN, INDUCTOR),
    ],
    "attention": [
        _decodes(["attention", "attention-16"], "bfloat16", PLAIN, FLASHINFER),
        _decodes(["attention", "attention-16"], "fp8"),
        Heat([Row("prefill", _PROMPT), Row("prefill-16", _PROMPT)], [OURS, CUDNN]),
        *_layers(),
    ],
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_main)
    parser.add_argument("folder", type=Path, help="where the results are saved, as they come")
    steps = "check", *ROUNDS
    parser.add_argument("--only", nargs="+", choices=steps, default=steps, help="default: all")


def _main(options: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"folder got {str(options.folder)!r}, expected one that can be made: {error}")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The contenders fill the cores already.
    threading.Thread(target=Worker().run, args=(_build_peers, None), daemon=True).start()
    has_passed = "check" not in options.only or _check(options.folder / "check.txt")
    for name, heats in ROUNDS.items():
        if name in options.only:
            has_passed &= run_round(heats, options.folder / f"{name}.json")
    return has_passed


def run_round(heats: Sequence[Heat], path: Path) -> bool:
    """Whether all of our own cells were timed."""
    start, results = time.perf_counter(), []
    print("Timed, in microseconds a layer. The roofline is by the datasheet.", flush=True)
    for result in contest.run(heats):
        results.append(result)
        save(results, path)
        print(_format(result), flush=True)
    save(results, path)
    print(f"That took {time.perf_counter() - start:.0f} s.", flush=True)
    return not any(OURS.name in result["failures"] for result in results)


def _build_peers() -> None:
    """FlashInfer takes minutes to compile, which pass during `check`."""
    importlib.import_module("benchmarks.peers.flashinfer").build()


def _check(path: Path) -> bool:
    with path.open("w") as log:
        command = [sys.executable, "-m", "mla_jax", "check", "--no-xla", "--timeout", "240"]
        done = subprocess.run(command, stdout=log, check=False)
    print(path.read_text().rpartition("\n\n")[2], flush=True)
    return done.returncode == 0


def _format(result: Result) -> str:
    row = " ".join(str(value) for value in result["row"].values() if value is not None)
    cells = [f"{who} {own['median'] * 1e6:.1f}" for who, own in result["seconds"].items()]
    line = f"{row:48} roofline {result['roofline_seconds'] * 1e6:.1f}, {', '.join(cells)}"
    reasons = (f"  {who}: {' '.join(why.split())[:200]}" for who, why in result["failures"].items())
    return "\n".join([line, *reasons])
