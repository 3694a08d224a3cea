"""The GPU back ends, with no GPU: FP16 graphs, builds, and TensorRT's calls."""

import ast
import json
import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from conftest import DRAFT, EXAMPLES, assert_alike, cli
from host_gpu import HostDriver, Reference, on_host, on_host_memory, opened  # noqa: F401

from ccfftool import CcffError, _kernels
from ccfftool.backends import engines, gpu, selfcheck, tensorrt_fp16
from ccfftool.backends.cpu import CpuBackend
from ccfftool.models import cards, graphs
from ccfftool.ops.streams import HOST

ROLES = ["detector", "generator", "embedder"]
needs_rtx = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs the rtx extra")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module", params=[*ROLES, "draft", "ccff-gan", "ff-gan"])
def model(request, tmp_path_factory):
    if request.param in ROLES:
        return cards.find(request.param, "builtin")
    if request.param == "draft":
        return cards.find("generator", DRAFT)
    torch = pytest.importorskip("torch", reason="needs the train extra")
    from ccfftool.training.export import model_folder
    from ccfftool.training.networks import backbones
    from ccfftool.training.papers import ccff_networks, ff_networks

    torch.manual_seed(0)
    if request.param == "ccff-gan":
        network, crop = ccff_networks.ToFront(ccff_networks.Generator(16)), backbones.FACE_96
    else:
        network, crop = ff_networks.ToFront((64, 29, 40), 16), backbones.FACE_100
        for _ in range(30):  # so that its batch norms have statistics
            network(torch.rand(2, 3, 100, 100) * 2 - 1)
    folder, place = tmp_path_factory.mktemp("paper"), model_folder.placement(crop)
    model_folder.export(
        network, ["view"], {"role": "generator", "input": place, "output": place}, folder
    )
    return cards.find("generator", folder)


def in_torch(graph):
    torch = pytest.importorskip("torch", reason="needs the train extra")
    from ccfftool.models.torch_graph import TorchGraph

    module = TorchGraph(graph)
    return lambda batch, stream: dict(
        zip(module.outputs, (out.numpy() for out in module(torch.from_numpy(batch))), strict=True)
    )


def test_torch_runs_a_graph_as_openvino_does(model):
    got = selfcheck.outputs(model, in_torch(graphs.read(model.graph)), HOST)
    for name, wanted in selfcheck.outputs(model, CpuBackend(exact=True).load(model), HOST).items():
        np.testing.assert_allclose(got[name], wanted, atol=2e-3, rtol=1e-3)


def test_a_torch_graph_can_be_fine_tuned():
    torch = pytest.importorskip("torch", reason="needs the train extra")
    from ccfftool.models.torch_graph import TorchGraph

    module = TorchGraph(graphs.read(cards.find("embedder", "builtin").graph), trainable=True)
    sum(output.square().sum() for output in module(torch.rand(1, 3, 128, 128))).backward()
    assert sum(p.numel() for p in module.parameters() if p.grad.any()) > 2e6


def test_the_fp16_graph_is_close_to_the_fp32_one(model):
    half = onnx.shape_inference.infer_shapes(graphs.to_fp16(graphs.read(model.graph)), True, True)
    types = {
        value.name: value.type.tensor_type.elem_type
        for value in (*half.graph.value_info, *half.graph.output)
    }
    for node in half.graph.node:
        if node.op_type in ("Conv", "GridSample", "InstanceNormalization"):
            assert types[node.output[0]] == (
                graphs.HALF if node.op_type == "Conv" else graphs.FLOAT
            )
    got, wanted = (
        next(iter(selfcheck.outputs(model, in_torch(g), HOST).values()))
        for g in (half, graphs.read(model.graph))
    )
    if model.role == "generator":
        assert 0 < np.mean((got - wanted) ** 2) < 2**2 / 10**4  # 40 dB, on a range of 2
    else:
        assert np.vdot(got, wanted) / np.linalg.norm(got) / np.linalg.norm(wanted) > 0.999


@needs_rtx
def test_tensorrt_rtx_builds_an_engine(model, tmp_path):
    path = engines.Compiler("rtx", "", tmp_path).build(model)
    assert list(tmp_path.iterdir()) == [path] and path.stat().st_size > 100_000


@needs_rtx
def test_build_engine_builds_only_what_is_missing(tmp_path):
    job = ["build-engine", "--runtime", "rtx", "--out", tmp_path / "engines"]
    assert cli(*job).stderr.count("Building") == 3
    next((tmp_path / "engines").glob("embedder*")).unlink()
    done = cli(*job)
    assert (done.returncode, done.stderr.count("Building"), done.stderr.count("up to date")) == (
        0,
        1,
        2,
    )


@needs_rtx
def test_turing_has_an_engine_of_its_own(tmp_path):
    embedder = cards.find("embedder", "builtin")
    path = engines.Compiler("rtx", "", tmp_path, turing=True).build(embedder)
    assert path.stat().st_size > 100_000
    assert path != engines.Compiler("rtx", "", tmp_path).path(embedder)


@pytest.mark.parametrize("role", ROLES)
def test_a_small_batch_gets_a_small_profile(role):
    largest = [most for *_, most in engines.profiles(cards.find(role, "builtin"), None)]
    count, *rest = largest[len(largest) // 2]
    first = next(most for most in largest if np.less_equal((count // 16, *rest), most).all())
    assert np.prod(first) == np.prod((count, *rest)) // 16


def test_an_engines_name_changes_with_what_it_depends_on(monkeypatch):
    def name(role="detector", card="A", version="11.0"):
        compiler = engines.Compiler("tensorrt", card, Path())
        vars(compiler)["trt"] = SimpleNamespace(__version__=version)
        return compiler.path(cards.find(role, "builtin")).stem[-24:]

    names = [name(), name(), name("embedder"), name(card="B"), name(version="11.1")]
    monkeypatch.setattr(engines, "LIMITS", gpu.LIMITS.scaled(0.5))
    assert len({*names, name()}) == 5


class Checked:
    """Lets through only the members, and the argument counts, that the real class documents."""

    calls = Counter()  # noqa: RUF012

    def __init__(self, real, **members):
        self._real, self._members = real, members

    def __setattr__(self, name, value):
        assert name.startswith("_") or isinstance(getattr(self._real, name), property)
        super().__setattr__(name, value)

    def __getattr__(self, name):
        documented, member = getattr(self._real, name), self._members[name]
        if isinstance(documented, property):
            return member

        def call(*arguments):
            signatures = re.findall(rf"{name}\((self.*)\) ->", documented.__doc__)
            parameters = [
                re.findall(r"\w+: ([^=]*?)( = .*?)?(?=, \w+: |$)", text)[1:] for text in signatures
            ]
            assert any(fits(arguments, each) for each in parameters), (name, arguments, signatures)
            self.calls[name] += 1
            return member(*arguments)

        return call


def fits(arguments, parameters):
    words = {int: "int|Int", str: "str", tuple: "tuple", bytes: "Buffer|buffer"}
    return sum(not default for _, default in parameters) <= len(arguments) <= len(
        parameters
    ) and all(
        re.search(words.get(type(value), getattr(value, "_real", type(value)).__name__), kind)
        for value, (kind, _) in zip(arguments, parameters, strict=False)
    )


@pytest.fixture
def backend(on_host_memory, monkeypatch, tmp_path):
    """OpenVINO behind TensorRT's interface. An engine's file holds its model's role."""
    trt = pytest.importorskip("tensorrt_rtx", reason="needs the rtx extra")
    backend = tensorrt_fp16.TensorRtBackend((0,), 2, HostDriver())
    backend.spoil, backend.built, backend.cached = (lambda output: output), [], []

    def engine_of(content):
        if (role := content.decode()) not in ROLES:
            return None
        model = cards.find(role, "builtin")
        network, profiles = CpuBackend(exact=True).load(model), engines.profiles(model, None)
        names = ["rgb", *network._names]

        def context_of(strategy):
            state = {}

            def run(stream):
                def array(name, shape):
                    return on_host(gpu.DeviceArray(state["at", name], shape, np.dtype("f"), None))

                assert state["memory"] and stream in backend.driver.queues
                for name, output in network(array("rgb", state["size"])).items():
                    array(name, output.shape)[:] = backend.spoil(output)
                return True

            def set_shape(name, shape):
                least, _, most = profiles[state["profile"]]
                state["outputs"], state["size"] = network(np.zeros(shape, "f")), shape
                return np.less_equal(least, shape).all() and np.less_equal(shape, most).all()

            return Checked(
                trt.IExecutionContext,
                set_optimization_profile_async=lambda number, _: not state.update(profile=number),
                set_input_shape=set_shape,
                update_device_memory_size_for_shapes=lambda: 4096,
                get_tensor_shape=lambda name: trt.Dims(state["outputs"][name].shape),
                set_device_memory=lambda address, size: state.update(memory=size >= 4096),
                set_tensor_address=lambda name, address: not state.update({("at", name): address}),
                execute_async_v3=run,
            )

        kernels = Checked(
            trt.IRuntimeCache, serialize=lambda: content, deserialize=backend.cached.append
        )
        config = Checked(
            trt.IRuntimeConfig,
            set_execution_context_allocation_strategy=lambda _: None,
            create_runtime_cache=lambda: kernels,
            set_runtime_cache=lambda given: given is kernels,
        )
        return Checked(
            trt.ICudaEngine,
            create_runtime_config=lambda: config,
            num_io_tensors=len(names),
            num_optimization_profiles=len(profiles),
            get_tensor_name=names.__getitem__,
            get_tensor_mode=lambda name: (
                trt.TensorIOMode.INPUT if name == "rgb" else trt.TensorIOMode.OUTPUT
            ),
            get_tensor_profile_shape=lambda _, number: list(map(trt.Dims, profiles[number])),
            get_tensor_shape=lambda _: trt.Dims([-1, 3, -1, -1]),
            create_execution_context=context_of,
        )

    def build(compiler, model):
        backend.built.append(model.role)
        engines.cache.store(compiler.path(model), model.role.encode())
        return compiler.path(model)

    monkeypatch.setattr(engines.Compiler, "build", build)
    vars(backend)["_runtime"] = Checked(trt.Runtime, deserialize_cuda_engine=engine_of)
    return backend


def test_every_tensorrt_call_fits_the_real_signature(backend):
    photos = [EXAMPLES] * 2
    backend.load(cards.find("embedder", "builtin"))  # so that its kernels are cached
    assert_alike(
        list(opened(backend).results(photos)),
        list(opened(Reference(exact=True)).results(photos)),
    )
    source = ast.parse(Path(tensorrt_fp16.__file__).read_text())
    calls = [ast.unparse(node.func) for node in ast.walk(source) if isinstance(node, ast.Call)]
    made = {
        call.split(".")[-1]
        for call in calls
        if re.search(r"(context|engine|_runtime|config|_kernels)\.\w+$", call)
    }
    assert len(made) > 10 and made == set(Checked.calls)
    assert backend.cached == [b"embedder"]


def test_a_missing_or_stale_engine_is_built(backend):
    model = cards.find("embedder", "builtin")
    for content in (None, None, b"from another version"):
        if content:
            backend.compiler.path(model).write_bytes(content)
        backend.load(model)
    assert backend.built == ["embedder"] * 2


@pytest.mark.parametrize(
    ("spoil", "cause"), [(lambda x: x * np.nan, "not finite"), (lambda x: x * 0, "disagrees")]
)
def test_the_self_check_refuses_a_bad_engine(spoil, cause, backend):
    backend.spoil = spoil
    for _ in range(2):
        with pytest.raises(CcffError, match=cause):
            backend.load(cards.find("generator", "builtin"))


def test_every_driver_call_exists():
    driver = pytest.importorskip("cuda.bindings.driver", reason="needs the rtx extra")
    from ccfftool.backends import cuda

    source = Path(cuda.__file__).read_text()
    for name in set(re.findall(r"\bcu\.([\w.]+)", source)):
        found = driver
        for part in name.split("."):
            found = getattr(found, part)
        assert found is not None


@pytest.mark.skipif(bool(_kernels.cuda_devices()), reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    "command", [["--backend", "tensorrt"], ["--backend", "torch"], ["--devices", "0"], None]
)
def test_asking_for_a_gpu_that_is_not_there_is_an_error(command, tmp_path):
    job = ["frontalize", EXAMPLES, *command] if command else ["build-engine"]
    done = cli(*job, "--out", tmp_path / "out")
    assert (
        done.returncode == 1
        and re.search("GPU|CUDA", done.stderr)
        and "Traceback" not in done.stderr
    )
    assert not (tmp_path / "out").exists()


def test_doctor_names_the_back_end_that_runs(tmp_path):
    chosen = cli("doctor").stdout.split()[-1]
    assert cli("frontalize", EXAMPLES, "--out", tmp_path / "out").stderr.startswith(
        f"Back end: {chosen} "
    )


def test_bench_reports_each_stage_and_batch_size(tmp_path):
    done = cli("bench", "--backend", "cpu", "--batch", "2,4", "--seconds", 0.01, "--out", tmp_path)
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert [row["batch"] for row in rows] == [2, 4] and (tmp_path / "bench.png").is_file()
    for row in rows:
        assert f"Bottleneck: {row['bottleneck']}" in done.stdout
        assert row["end_to_end"]["faces_per_s"] == row["end_to_end"]["images_per_s"]
        # The stages' times for an image add up to the whole, and the largest is the bottleneck.
        each = {name: 1 / stage["images_per_s"] for name, stage in row["stages"].items()}
        assert each.pop("all") == pytest.approx(sum(each.values())) and len(each) == 6
        assert row["bottleneck"] == max(each, key=each.get)
        assert all(stage["images"] % row["batch"] == 0 for stage in row["stages"].values())
