"""Fixtures that spare a test the slow parts of an export that it makes no claim about."""

import functools

import pytest

from trainables.checks.files import LeftOut


@pytest.fixture(scope="module", autouse=True)
def short_timings():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainables.export.timing.TURN_SECONDS", 1e-4)
        patch.setattr("trainables.export.timing.MOST_TURNS", 12)
        yield


@functools.cache
def _cached(function):
    return functools.cache(function)


@pytest.fixture(scope="module", autouse=True)
def one_onnx_registry():
    """torch parses the source of every ONNX operator anew for each export, which is most of a small model's time."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(_cached(ONNXRegistry.from_torchlib)))
        yield


@pytest.fixture
def without_pt2(monkeypatch):
    def refuse(*_):
        raise LeftOut("this test needs none")

    monkeypatch.setattr("trainables.export.pt2.trace", refuse)
