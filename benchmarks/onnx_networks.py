"""The suite's BERT and ResNet as ONNX models, in the operators that their usual exports have."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from suites.networks.convnets import resnet_stride
from suites.networks.transformers import BERT_EPSILON, HEADS

Feed = dict[str, np.ndarray]


class Graph:
    """`graph.Add(x, array)` adds a node and returns the name of its value. Arrays become initializers."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def __getattr__(self, operator: str) -> Callable[..., str]:
        def add(*operands: Any, **attributes: Any) -> str:
            result = f"value{len(self.nodes)}"
            self.nodes.append(
                helper.make_node(operator, [*map(self._name, operands)], [result], **attributes)
            )
            return result

        return add

    def _name(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        self.constants.append(numpy_helper.from_array(np.asarray(operand), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def save(self, path: Path, feed: Feed, result_shape: tuple[int, ...]) -> None:
        """The last node gives the result."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feed.items()
        ]
        result = helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, result_shape)
        graph = helper.make_graph(self.nodes, "network", inputs, [result], self.constants)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), path)


def bert(weights: Any, ids: np.ndarray, mask: np.ndarray) -> tuple[Graph, Feed]:
    g = Graph()

    def dense(layer: Any, x: str) -> str:
        return g.Add(g.MatMul(x, layer["matrix"]), layer["bias"])

    def norm(layer: Any, x: str) -> str:
        return g.LayerNormalization(x, layer["gain"], layer["bias"], epsilon=BERT_EPSILON)

    def heads(layer: Any, x: str, order: tuple[int, ...] = (0, 2, 1, 3)) -> str:
        return g.Transpose(g.Reshape(dense(layer, x), [0, 0, HEADS, -1]), perm=order)

    scale = np.float32((weights["words"].shape[1] // HEADS) ** -0.5)
    kept = g.Cast("mask", to=TensorProto.FLOAT)
    penalty = g.Unsqueeze(g.Mul(g.Sub(np.float32(1), kept), np.float32(-1e30)), [1, 2])
    x = norm(weights["norm"], g.Add(g.Gather(weights["words"], "ids"), weights["positions"][: ids.shape[1]]))
    for block in weights["blocks"]:
        scores = g.MatMul(heads(block["q"], x), heads(block["k"], x, (0, 2, 3, 1)))
        shares = g.Softmax(g.Add(g.Mul(scores, scale), penalty))
        mixed = g.Transpose(g.MatMul(shares, heads(block["v"], x)), perm=(0, 2, 1, 3))
        x = norm(block["attention_norm"], g.Add(x, dense(block["out"], g.Reshape(mixed, [0, 0, -1]))))
        x = norm(block["mlp_norm"], g.Add(x, dense(block["down"], g.Gelu(dense(block["up"], x)))))
    g.Div(g.ReduceSum(g.Mul(x, g.Unsqueeze(kept, [2])), [1], keepdims=0), g.ReduceSum(kept, [1]))
    return g, {"ids": ids, "mask": mask}


def resnet(weights: Any, image: np.ndarray) -> tuple[Graph, Feed]:
    g = Graph()

    def apply(unit: Any, x: str, stride: int = 1) -> str:
        kernel = unit["kernel"]
        x = g.Conv(x, kernel.transpose(3, 2, 0, 1), strides=[stride] * 2, pads=[len(kernel) // 2] * 4)
        return g.BatchNormalization(x, *(unit["norm"][name] for name in ("gain", "bias", "mean", "variance")))

    x = g.Relu(apply(weights["stem"], "image", 2))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for number, block in enumerate(weights["blocks"]):
        stride = resnet_stride(number, block)
        y = apply(block["widen"], g.Relu(apply(block["mix"], g.Relu(apply(block["narrow"], x)), stride)))
        x = g.Relu(g.Add(y, apply(block["shortcut"], x, stride) if "shortcut" in block else x))
    g.Gemm(g.Flatten(g.GlobalAveragePool(x)), weights["head"]["matrix"], weights["head"]["bias"])
    return g, {"image": np.ascontiguousarray(image.transpose(0, 3, 1, 2))}
