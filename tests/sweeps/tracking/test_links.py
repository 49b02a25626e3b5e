"""MLflow shares the folder's model files where both are on one disk."""

import errno
import os
import shutil
import sys

import numpy as np
import pytest

from sweeps.commands import clean
from tests.support import sweep_inline, write_space
from tests.sweeps.tracking.test_registry import X, load
from tests.tracking import mirror_inline, new_store
from tests.trainables.export.quick import short_timings  # noqa: F401

WORDS = ("trials=2", "train.epochs=2", "stopping=none", "pruning=oneshot")


def model_files(folder):
    """Each file once, however many names it has."""
    return {file.stat().st_ino for file in folder.rglob("*") if file.suffix in (".safetensors", ".pt2")}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return sweep_inline(write_space(tmp_path_factory.mktemp("links")), *WORDS)


@pytest.fixture
def sweep(finished, tmp_path):
    """A copy of the finished sweep, and an empty store beside it."""
    shutil.copytree(finished.parent.parent, tmp_path, dirs_exist_ok=True)
    return tmp_path / "results" / finished.name, new_store(tmp_path / "results")


def test_mlflow_holds_no_second_copy_and_lets_go_of_what_is_cleaned(sweep):
    (folder, uri), artifacts = sweep, sweep[0].parent / "mlflow-artifacts"
    assert mirror_inline(folder, uri) == 0
    assert len(model_files(artifacts)) >= 6 and model_files(artifacts) <= model_files(folder)
    manifest = folder / "sweep.json"
    manifest.write_text(manifest.read_text().replace('"tracking.uri": "none"', f'"tracking.uri": "{uri}"'))
    clean.main([str(folder), "delete=true"])
    assert not list(artifacts.rglob("checkpoint/*")) and model_files(artifacts) <= model_files(folder)


def test_on_another_disk_the_files_are_copied(sweep, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    (folder, uri), artifacts = sweep, sweep[0].parent / "mlflow-artifacts"
    monkeypatch.setattr(os, "link", refuse)
    (folder / "best/model.safetensors").chmod(0o600)
    assert mirror_inline(folder, uri) == 0
    assert len(model_files(artifacts) - model_files(folder)) >= 8
    assert not any(file.is_symlink() for file in artifacts.rglob("*"))
    assert [file.stat().st_mode & 0o777 for file in artifacts.rglob("best/model.safetensors")] == [0o600]


def test_a_registered_model_whose_shared_weights_were_changed_is_refused_until_the_command_mends_it(
    sweep, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "sweep_and_prune_loader", object())  # as after loading an earlier release's model
    folder, uri = sweep
    mirror_inline(folder, uri)
    expected = load(uri, "models:/toy@best").predict(X.numpy())
    weights = folder / "best/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ValueError, match="has changed since it was logged"):
        load(uri, "models:/toy@best")
    mirror_inline(sweep_inline(tmp_path / "toy.yaml", *WORDS), uri)
    np.testing.assert_array_equal(load(uri, "models:/toy@best").predict(X.numpy()), expected)
