"""An ONNX graph's backbone in 8 bits, with no photos to calibrate on. The localiser and the heads stay in float."""

import zlib
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import nn

from fgvc_fast.nn.class_attention import ClassAttention
from fgvc_fast.nn.network import Network

LEVELS = 64  # of a multiplied weight: a CPU without VNNI sums pairs of products in 16 bits, and more would overflow


def _mark(weight: np.ndarray) -> tuple:
    return weight.shape, zlib.crc32(weight.tobytes())


def _integer_product(tokens: str, weight: str, scale: str, out: str) -> Iterator[NodeProto]:
    """The pattern that onnxruntime fuses into one kernel."""
    yield helper.make_node("DynamicQuantizeLinear", [tokens], [f"{out}.bytes", f"{out}.step", f"{out}.zero"])
    yield helper.make_node("MatMulInteger", [f"{out}.bytes", weight, f"{out}.zero"], [f"{out}.sums"])
    yield helper.make_node("Cast", [f"{out}.sums"], [f"{out}.floats"], to=TensorProto.FLOAT)
    yield helper.make_node("Mul", [f"{out}.step", scale], [f"{out}.scale"])
    yield helper.make_node("Mul", [f"{out}.floats", f"{out}.scale"], [out])


class _Rewriter:
    """Gives the nodes that stand for one node. Both passes share each weight's 8-bit form."""

    def __init__(self, graph: onnx.GraphProto, network: Network) -> None:
        layers = [layer for part in network.pretrained_parts() for layer in part.modules()]
        # The exporter renames weights and folds BatchNorm into kernels, so they are known by content and by shape.
        self.matrices = {_mark(layer.weight.numpy().T) for layer in layers if isinstance(layer, nn.Linear)}
        self.kernels = {tuple(layer.weight.shape) for layer in layers if isinstance(layer, nn.Conv2d)}
        readers = [layer for layer in layers if isinstance(layer, ClassAttention)]
        self.of_one_token = {_mark(weight.numpy()) for reader in readers for weight in reader.parameters()}
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.added: dict[str, np.ndarray] = {"int8.tiny": np.array(1e-12, np.float32), "int8.last": np.array([-1])}
        self.normalised = {node.output[0] for node in graph.node if node.op_type == "LayerNormalization"}
        self.names: dict[tuple, str] = {}

    def __call__(self, node: NodeProto) -> Iterator[NodeProto]:
        if node.op_type == "Transpose" and node.input[0] in self.constants:
            self.constants[node.output[0]] = self.constants[node.input[0]].transpose(node.attribute[0].ints)
        weight = self.constants.get(node.input[1]) if node.op_type in ("MatMul", "Gemm", "Conv") else None
        if weight is not None and node.op_type == "MatMul" and _mark(weight) in self.matrices:
            yield from self._product(node, *self._stored(weight, (0,), LEVELS))
        elif weight is not None and node.op_type == "Conv" and weight.shape in self.kernels:
            yield from self._in_float(node, *self._stored(weight, (1, 2, 3), 127))
        elif weight is not None and _mark(weight) in self.of_one_token:
            yield from self._in_float(node, *self._stored(weight, (1,), 127))
        else:
            yield node

    def _stored(self, weight: np.ndarray, axes: tuple[int, ...], levels: int) -> tuple[str, str]:
        """The names of a weight's integers, and of its scale for each output channel."""
        name = self.names.setdefault(_mark(weight), f"int8.{len(self.names)}")
        scale = np.abs(weight).max(axes, keepdims=axes != (0,)).clip(min=1e-12) / levels
        self.added |= {name: np.round(weight / scale).astype(np.int8), f"{name}.scale": scale}
        return name, f"{name}.scale"

    def _product(self, node: NodeProto, weight: str, scale: str) -> Iterator[NodeProto]:
        """A few of a ViT's tokens dwarf the others, so each is brought to a peak of one, unless it is normalised."""
        (tokens, _), (out,) = node.input, node.output
        if tokens in self.normalised:
            yield from _integer_product(tokens, weight, scale, out)
            return
        yield helper.make_node("Abs", [tokens], [f"{out}.sizes"])
        yield helper.make_node("ReduceMax", [f"{out}.sizes", "int8.last"], [f"{out}.largest"])
        yield helper.make_node("Max", [f"{out}.largest", "int8.tiny"], [f"{out}.peak"])
        yield helper.make_node("Div", [tokens, f"{out}.peak"], [f"{out}.even"])
        yield from _integer_product(f"{out}.even", weight, scale, f"{out}.product")
        yield helper.make_node("Mul", [f"{out}.product", f"{out}.peak"], [out])

    def _in_float(self, node: NodeProto, weight: str, scale: str) -> Iterator[NodeProto]:
        """Only stored in 8 bits: an integer convolution is slower unless calibrated, and one token costs nothing."""
        out = node.output[0]
        yield helper.make_node("Cast", [weight], [f"{out}.floats"], to=TensorProto.FLOAT)
        yield helper.make_node("Mul", [f"{out}.floats", scale], [f"{out}.kernel"])
        node.input[1] = f"{out}.kernel"
        yield node


def quantise(graph: onnx.GraphProto, network: Network) -> None:
    """Rewrite the graph of `network` in place, with ONNX's standard operators only."""
    rewrite = _Rewriter(graph, network)
    nodes, needed = [new for node in graph.node for new in rewrite(node)], {output.name for output in graph.output}
    kept = []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(node.input)
    tensors = [*graph.initializer, *(numpy_helper.from_array(array, name) for name, array in rewrite.added.items())]
    for field, content in ((graph.node, kept[::-1]), (graph.initializer, [t for t in tensors if t.name in needed])):
        del field[:]
        field.extend(content)
    del graph.value_info[:]
