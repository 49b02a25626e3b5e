"""How many slots a sweep gets."""

import pytest

from sweeps.cluster import pool
from sweeps.cluster.connection import Runtime
from sweeps.config.settings import SweepSettings


@pytest.mark.parametrize(("cores", "notes"), [(1, 1), (4, 0)])
def test_gpus_that_stay_idle_for_want_of_cores_get_a_note(monkeypatch, cores, notes):
    monkeypatch.setattr(pool.ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": cores, "GPU": 4}}])
    monkeypatch.setattr(pool, "_cuda_works", lambda: True)
    monkeypatch.setattr(pool, "available_bytes", lambda: 2**40)
    said = []
    assert pool.plan_slots(SweepSettings(), Runtime(True, True, ""), said.append) == (cores, 1)
    assert said == ["The GPUs have room for 4 slots, but at cpus=1 the cores only for 1."][:notes]
