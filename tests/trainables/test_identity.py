"""stored_identities.json holds what the first release computed. Never regenerate it."""

import dataclasses
import json
from pathlib import Path

import pytest
from pydantic import create_model
from pydantic_core import to_jsonable_python

from sweeps.config.tasks import import_task
from sweeps.identity import fingerprints, problem
from sweeps.identity.inputs import changed_fingerprints
from sweeps.results.migrations import upgrade_manifest
from tests.levels import each_level
from tests.support import configure, write_space
from trainables import SettingError, fit, identity
from trainables.data.settings import FoldSettings
from trainables.export.settings import DeploySettings
from trainables.identity import describe
from trainables.pruning.levels import Cut, Level, plan_chains
from trainables.pruning.settings import PruningSettings
from trainables.settings import parse
from trainables.storage import Location
from trainables.tasks import lenet
from trainables.tasks.forecast import Forecast
from trainables.tasks.lenet import LeNet
from trainables.tasks.pfn import Pfn
from trainables.tasks.tabular import Tabular
from trainables.tasks.variants import Variants
from trainables.training.settings import TrainSettings

STORED = json.loads(Path(__file__).with_name("stored_identities.json").read_text())
OLD_TRAINING = identity.format_1_defaults(TrainSettings)


def with_new_field(kind):
    """The class as a later release might define it."""
    later = dataclasses.make_dataclass(kind.__name__, [("added", int, 3)], bases=(kind,), frozen=True)
    later.__module__ = kind.__module__
    return later


@pytest.mark.parametrize("space", STORED["tasks"])
def test_a_built_in_task_is_described_as_it_was_stored(space):
    name = STORED["tasks"][space].partition("(")[0]
    kind = import_task(f"trainables.tasks.{'forecast' if space == 'vit' else space}.{name}", ".")
    old = identity.format_1_defaults(kind)
    assert describe(kind(**old)) == describe(with_new_field(kind)(**old)) == STORED["tasks"][space]
    assert (describe(kind()) == STORED["tasks"][space]) == (not old)
    assert describe(with_new_field(kind)(added=4)).endswith(", added=4)")


def test_every_old_default_belongs_to_a_field_whose_default_is_another_today():
    kinds = [Forecast, Pfn, Tabular, Variants, TrainSettings, FoldSettings, PruningSettings, DeploySettings]
    by_name = {kind.__name__: kind for kind in kinds}
    for name, old in identity.FORMAT_1_DEFAULTS.items():
        today = identity.field_defaults(by_name[name])
        assert all(to_jsonable_python(today[field]) != value for field, value in old.items())


def test_a_new_setting_counts_only_when_it_is_set():
    later = create_model("TrainSettings", __base__=TrainSettings, __module__=TrainSettings.__module__, added=(int, 3))
    assert describe(later(lr=0.1)) == describe(TrainSettings(lr=0.1)) != describe(later(lr=0.1, added=4))


def test_every_field_of_a_users_task_counts_even_at_its_default():
    mine = dataclasses.make_dataclass("Mine", [("width", int, 8)], bases=(with_new_field(LeNet),), frozen=True)
    assert describe(mine()).endswith("label_smoothing=0.0, width=8)")


def test_levels_keep_their_stored_keys():
    settings = parse(PruningSettings, STORED["levels"]["pruning"])
    chains = plan_chains(Level("task", 0, {"epochs": 2} | OLD_TRAINING), settings)
    assert [[level.key for level in chain.levels] for chain in chains] == STORED["levels"]["keys"]
    pruned = each_level(LeNet(size=60), {"steps": 1} | OLD_TRAINING, {"schedule": "oneshot"})
    assert [one.level.key for one in pruned] == STORED["pruned"]


def test_a_new_field_renames_a_level_only_when_it_is_set():
    level, cut = with_new_field(Level), with_new_field(Cut)
    key = Level("task", 0, {}, cut=Cut()).key
    assert level("task", 0, {}, cut=cut()).key == key
    assert key not in (level("task", 0, {}, cut=cut(), added=4).key, level("task", 0, {}, cut=cut(added=4)).key)


def test_fit_accepts_a_stored_folder_for_the_same_call_only(tmp_path):
    (tmp_path / "run.txt").write_text(STORED["run.txt"])
    assert len(fit(LeNet(size=60), {"steps": 1}, folder=tmp_path).history) == 1
    with pytest.raises(SettingError, match="other settings"):
        fit(LeNet(size=60), {"steps": 2}, folder=tmp_path)


def test_a_built_in_task_changes_with_its_version_and_not_with_its_code(monkeypatch, tmp_path):
    manifest = {"format": 1, "fingerprints": STORED["tabular fingerprints"]}
    stored = upgrade_manifest(manifest, Location(str(tmp_path)))["fingerprints"]
    first = fingerprints(configure("tabular"))
    assert not any(first.values())
    assert changed_fingerprints(stored, first) == []
    monkeypatch.setitem(identity.TASK_VERSIONS, "tabular", 2)
    second = fingerprints(configure("tabular"))
    for before in (stored, first):
        (found,) = changed_fingerprints(before, second)
        assert found.text == "the version of trainables.tasks.tabular has changed"
    assert changed_fingerprints(second, second) == []


def test_a_task_that_extends_a_built_in_one_has_its_own_code_and_that_version(tmp_path, monkeypatch):
    monkeypatch.setitem(identity.TASK_VERSIONS, "lenet", 2)
    (tmp_path / "mine.py").write_text("from trainables.tasks import lenet\nclass Mine(lenet.LeNet): ...\n")
    config = configure(write_space(tmp_path, task={"_target_": "mine.Mine"}, search={"train.lr": [0.1, 0.003]}))
    found = fingerprints(config)
    assert (list(found["code"]), found["versions"]) == (["mine"], {"trainables.tasks.lenet": "2"})


def test_a_new_field_of_a_built_in_task_renames_no_sweep(monkeypatch):
    before = problem(configure("lenet"))
    monkeypatch.setattr(lenet, "LeNet", with_new_field(LeNet))
    assert problem(configure("lenet")) == problem(configure("lenet", "task.added=3")) == before
