import pytest
import torch

from tests.trainables.small import Small, run
from trainables.training import loop
from trainables.training.diagnostics import EnergyMeter, find_counters
from trainables.training.parallel import Ranks

CPU = torch.device("cpu")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_rapl_sums_packages_over_a_wrap_and_leaves_out_what_they_contain(tmp_path):
    zones = {"intel-rapl:0": "package-0", "intel-rapl:1": "package-1", "intel-rapl:0:0": "core", "intel-rapl:2": "psys"}
    for zone, name in zones.items():
        for file, text in {"name": name, "energy_uj": "9000000", "max_energy_range_uj": "10000000"}.items():
            write(tmp_path / "class/powercap" / zone / file, text)
    meter = EnergyMeter(Ranks(), find_counters(CPU, tmp_path))
    for zone in zones:
        write(tmp_path / "class/powercap" / zone / "energy_uj", "2000000" if zone == "intel-rapl:1" else "9500000")
    assert meter.spent() == pytest.approx(0.5 + 3)


def test_a_run_reports_the_joules_of_crays_counter_over_a_resume(tmp_path, monkeypatch):
    counter = tmp_path / "cray/pm_counters/energy"
    write(counter, "1000 J 123 us")

    class Hungry(Small):
        def after_update(self, model, progress):
            write(counter, f"{int(counter.read_text().split()[0]) + 7} J 456 us")

    monkeypatch.setattr(loop, "find_counters", lambda device: find_counters(device, tmp_path))
    run(Hungry(), {"epochs": 3}, tmp_path / "run", pauses=[37], go_on=lambda: False)
    write(counter, "50000 J 789 us")  # other work, while the run was paused
    assert run(Hungry(), {"epochs": 3}, tmp_path / "run").metrics["joules"] == 6 * 7


def test_energy_is_not_invented_where_it_cannot_be_read(tmp_path):
    assert EnergyMeter(Ranks(), find_counters(CPU, tmp_path)).spent() is None
