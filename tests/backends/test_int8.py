import numpy as np
import onnx
from conftest import write_graph

from ccfftool.backends.cpu import CpuBackend

CONVOLUTION = """g (float[n, 32, 8, 8] x) => (float[n, 16, 6, 6] y)
<float one = {1}, uint8 zero = {0}> {
    bytes = QuantizeLinear(x, one, zero)
    rounded = DequantizeLinear(bytes, one, zero)
    filters = DequantizeLinear<axis=0>(levels, steps)
    y = Conv(rounded, filters)
}"""


def test_the_largest_int8_products_do_not_overflow(tmp_path):
    model = onnx.load(write_graph(tmp_path / "m.onnx", CONVOLUTION))
    stored = {"levels": np.full((16, 32, 3, 3), 126, np.int8), "steps": np.full(16, 1e-3, "f")}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in stored.items())
    onnx.save(model, tmp_path / "m.onnx")
    outputs = CpuBackend().compile(tmp_path / "m.onnx")(np.full((4, 32, 8, 8), 255, "f"))
    np.testing.assert_allclose(outputs["y"], 255 * 0.126 * 32 * 9, rtol=1e-2)
