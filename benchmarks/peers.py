"""Time served networks on fusel, ONNX Runtime and OpenVINO, in one process, after checking that they agree.

The weights are the same, and are constants for every engine. A ratio is the faster peer's time over fusel's,
so above 1 is a win. ONNX Runtime runs f32 and its own dynamic int8, and OpenVINO runs f32 and bf16.
"""

import argparse
import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from suites.networks import convnets, transformers
from suites.networks.layers import frozen
from tables import SPREAD_COLUMNS, describe_failure, header, line, milliseconds, spread
from timing import Call, caller, check, race

from fusel.runtime.resources import choose_threads

LIBRARIES = "onnx", "onnxruntime", "openvino"
NARROW_TOLERANCE = 0.1  # Each engine rounds in other places.


class Served(NamedTuple):
    build: Callable[[str], Any]  # From a precision to the function and its arguments.
    architecture: str  # The function of `onnx_networks` that writes it.
    precision: str


NETWORKS = {
    "language/bert_base": Served(transformers.bert_base, "bert", "f32"),
    "language/minilm_batch": Served(partial(transformers.minilm, batch=8), "bert", "f32"),
    "vision/resnet50": Served(convnets.resnet50, "resnet", "f32"),
    "narrow/bert_base_bf16": Served(transformers.bert_base, "bert", "bf16"),
    "narrow/resnet50_bf16": Served(convnets.resnet50, "resnet", "bf16"),
    "narrow/bert_base_int8": Served(transformers.bert_base, "bert", "int8"),
    "narrow/minilm_batch_int8": Served(partial(transformers.minilm, batch=8), "bert", "int8"),
}


def open_onnx_runtime(path: Path, feed: dict[str, np.ndarray], precision: str) -> Call:
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    onnxruntime.disable_telemetry_events()
    if precision == "int8":
        original, path = path, path.with_stem("quantized")
        quantize_dynamic(original, path, op_types_to_quantize=["MatMul"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = choose_threads(None)
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would slow the next engine.
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feed)[0]


def open_openvino(path: Path, feed: dict[str, np.ndarray], precision: str) -> Call:
    sys.modules["openvino_telemetry"] = None  # pip installs it with OpenVINO, which does without if it must.
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": choose_threads(None),
        "INFERENCE_PRECISION_HINT": precision,
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer(feed)[0]


PEERS = {"ONNX Runtime": (open_onnx_runtime, ("f32", "int8")), "OpenVINO": (open_openvino, ("f32", "bf16"))}


def measure(network: Served) -> tuple[float, dict[str, float]]:
    """The seconds of fusel, and of each peer that has the precision."""
    import onnx_networks

    function, inputs = frozen(*network.build(network.precision))
    ours = caller(jax.jit(function), jax.device_put(inputs))
    result = np.asarray(ours(), np.float32)
    _, f32_arguments = network.build("f32")
    graph, feed = getattr(onnx_networks, network.architecture)(*f32_arguments)
    with tempfile.TemporaryDirectory() as folder:
        graph.save(path := Path(folder, "network.onnx"), feed, result.shape)
        theirs = {
            name: open_peer(path, feed, network.precision)
            for name, (open_peer, precisions) in PEERS.items()
            if network.precision in precisions
        }
    for call in theirs.values():
        check(result, call(), 1e-4 if network.precision == "f32" else NARROW_TOLERANCE)
    our_seconds, *their_seconds = race(ours, *theirs.values())
    return our_seconds, dict(zip(theirs, their_seconds, strict=True))


def summary(rows: list[tuple[float, dict[str, float]]]) -> str:
    ratios = {"The faster peer": [min(theirs.values()) / ours for ours, theirs in rows]}
    ratios |= {peer: [theirs[peer] / ours for ours, theirs in rows if peer in theirs] for peer in PEERS}
    lines = (line([peer, len(each), *spread(each)]) for peer, each in ratios.items() if each)
    return "\n".join([header(["Beside", "Networks", *SPREAD_COLUMNS]), *lines])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", type=re.compile, help="a regex over family/name")
    chosen = list(filter(parser.parse_args().pattern.search, NETWORKS))
    print("\n### Served networks\n")
    if not chosen:  # No error, since `make bench` passes on a pattern that is meant for the suites.
        print(f"None matches. There are {', '.join(NETWORKS)}.")
        return 0
    if missing := [name for name in LIBRARIES if not find_spec(name)]:
        print(f"Skipped: {', '.join(chosen)} (need {', '.join(missing)}).")
        return 0
    os.environ["FUSEL_CACHE"] = "0"
    jax.config.update("jax_platforms", "fusel")
    logging.disable(logging.WARNING)  # The quantiser's advice.

    print(header(["Network", *(f"{engine} (ms)" for engine in (*PEERS, "fusel")), "Ratio"]))
    rows = []
    for label in chosen:
        try:
            ours, theirs = measure(NETWORKS[label])
        except Exception as error:
            print(line([label, f"FAILS: {describe_failure(error)}"]), flush=True)
            continue
        finally:
            jax.clear_caches()  # They hold the weights.
        rows.append((ours, theirs))
        times = [milliseconds(theirs[peer]) if peer in theirs else "" for peer in PEERS]
        print(line([label, *times, milliseconds(ours), f"**{min(theirs.values()) / ours:.2f}**"]), flush=True)
    if rows:
        print(f"\n{summary(rows)}")
    return int(len(rows) < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
