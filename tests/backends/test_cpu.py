"""The CPU back end's cache of compiled models, and its helper processes."""

import numpy as np
import pytest
from conftest import assert_alike

from ccfftool import Frontalizer
from ccfftool.backends.cpu import THREADS, CpuBackend
from ccfftool.models import cards


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run(network, model):
    shape = (5, 3, *model.convention.template.size[::-1])
    return network(np.random.default_rng(0).uniform(-1, 1, shape).astype("f"))


def assert_same(got, wanted):
    assert list(got) == list(wanted)
    for name in wanted:
        np.testing.assert_array_equal(got[name], wanted[name])


@pytest.mark.parametrize("role", ["generator", "embedder"])
def test_a_model_from_the_cache_gives_what_a_compiled_one_does(role, home):
    model, backend = cards.find(role, "builtin"), CpuBackend(exact=True)
    wanted = run(backend.compile(model.graph), model)
    backend.load(model)
    backend._read = None  # so that it cannot be compiled again
    assert_same(run(backend.load(model), model), wanted)


def test_a_damaged_or_unwritable_cache_changes_nothing(home):
    model = cards.find("embedder", "builtin")
    wanted = run(CpuBackend().load(model), model)
    (stored,) = home.glob("ccfftool/cpu/*")
    whole = stored.read_bytes()
    for damaged in (whole[: len(whole) // 2], whole[:90_000] + b"x" * 999 + whole[90_999:]):
        stored.write_bytes(damaged)
        assert_same(run(CpuBackend().load(model), model), wanted)
        assert stored.read_bytes() != damaged
    home.rename(home.with_name("gone"))
    home.write_text("not a folder")
    assert_same(run(CpuBackend().load(model), model), wanted)


def test_a_user_with_no_home_can_load_a_model(monkeypatch):
    model = cards.find("embedder", "builtin")
    wanted = run(CpuBackend().load(model), model)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr("os.path.expanduser", lambda path: path)
    assert_same(run(CpuBackend().load(model), model), wanted)


def test_many_workers_bring_helper_processes(frontalizer, gallery):
    assert CpuBackend().helpers(THREADS) == []
    many = Frontalizer(backend="cpu", workers=THREADS + 1)
    many.pool.start(wait=True)
    many.pipeline.detect = None  # so that only a helper can do the work
    assert many.pool.ready == 2
    photos = sorted(gallery.glob("*.jpg"))
    assert_alike(list(many.results(photos)), list(frontalizer.results(photos)))
