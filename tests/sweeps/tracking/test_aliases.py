"""An alias only goes to a model that has its score, and only by scores that mean the same."""

import pytest

from sweeps import SweepError
from tests.support import InlinePool, read_json, sweep_inline, write_space
from tests.sweeps.tracking.test_registry import holders
from tests.tracking import client, mirror_inline, new_store
from tests.trainables.export.quick import short_timings  # noqa: F401

LOSS = "return nn.functional.cross_entropy(model(batch[0]), batch[1])"
FORWARD = "return self.head(self.drop(self.hidden(x).relu()))"
SMOOTHING = '    label: str = ""\n', '    label: str = ""\n    smoothing: float = 0.3\n'


@pytest.fixture
def space(tmp_path):
    return write_space(tmp_path, trials=1, train={"epochs": 1})


def edit(space, old, new):
    code = (space.parent / "toy.py").read_text()
    assert old in code
    (space.parent / "toy.py").write_text(code.replace(old, new))


def holder_after_a_better_score(space, change):
    """Who has `best` once a sweep with a lower loss has followed the first. `change` returns that sweep's words."""
    uri = new_store(space.parent)
    first = sweep_inline(space, "name=first")
    assert mirror_inline(first, uri) == 0
    second = sweep_inline(space, "name=second", "train.epochs=4", "train.lr=0.03", *(change() or ()))
    assert mirror_inline(second, uri) == 0
    scores = [read_json(folder / "summary.json")["best"]["score"] for folder in (first, second)]
    assert scores[1] < scores[0]
    return holders(uri)["best"]


def test_a_loss_on_another_scale_does_not_take_the_alias(space):
    assert holder_after_a_better_score(space, lambda: edit(space, LOSS, f"{LOSS} / 2")) == "first"


def test_nor_does_another_value_of_a_setting_that_the_loss_reads(space):
    edit(space, *SMOOTHING)
    edit(space, LOSS, LOSS.replace("batch[1])", "batch[1], label_smoothing=self.smoothing)"))
    assert holder_after_a_better_score(space, lambda: ["task.smoothing=0"]) == "first"


def test_nor_does_an_edit_of_a_loss_that_the_model_computes_for_each_row(space):
    per_row = "nn.functional.cross_entropy(logits, y, reduction='none')"
    edit(space, "def forward(self, x):", "def forward(self, x, y=None):")
    edit(space, FORWARD, f"logits = {FORWARD[7:]}\n        return logits if y is None else {per_row}")
    edit(space, LOSS, "return model(*batch).mean()")
    assert holder_after_a_better_score(space, lambda: edit(space, per_row, f"{per_row} / 2")) == "first"


def test_a_better_model_of_another_architecture_takes_it(space):
    def change():
        edit(space, ".relu()", ".tanh()")
        return ["task.width=32"]

    assert holder_after_a_better_score(space, change) == "second"


def test_a_file_that_misses_its_score_fails_every_command_and_is_not_registered(space, monkeypatch):
    edit(space, FORWARD, f"{FORWARD} * float(os.environ['TOY_TEMPERATURE'])")
    monkeypatch.setenv("TOY_TEMPERATURE", "1")

    def change_after_training(job, event):
        if job.kind == "train" and event.kind == "end":
            monkeypatch.setenv("TOY_TEMPERATURE", "9")

    uri = new_store(space.parent)
    for pool in (InlinePool(on_event=change_after_training), InlinePool()):
        with pytest.raises(SweepError, match="best/ must not be used"):
            sweep_inline(space, "name=s", "pruning=oneshot", pool=pool)
        assert "level" not in {job.kind for job in pool.jobs}
    assert mirror_inline(space.parent / "results/s", uri) == 0
    assert not client(uri).search_model_versions()


def test_a_level_outside_the_tolerance_is_registered_without_an_alias(space):
    uri = new_store(space.parent)
    words = ["train.epochs=5", "train.lr=0.03", "pruning=oneshot", "pruning.sparsity=0.9", "pruning.after=none"]
    folder = sweep_inline(space, *words)
    assert read_json(folder / "summary.json")["pruning"]["within_tolerance"] is False
    assert mirror_inline(folder, uri) == 0
    assert len(client(uri).search_model_versions()) == 2
    assert {alias.partition("-")[0] for alias in holders(uri)} == {"best"}
