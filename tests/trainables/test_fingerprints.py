"""An edit anywhere in a task's rows or files is seen, and nothing else is taken for one."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from trainables import Rows, Stream, Task, file_fingerprints, row_fingerprints
from trainables.data.parts import load_data
from trainables.data.settings import FoldSettings
from trainables.file_fingerprints import content_of
from trainables.identity import changed_sets
from trainables.row_fingerprints import rows_fingerprint
from trainables.storage import Location


@dataclass(frozen=True)
class Given(Task):
    source: Any

    def data(self):
        return self.source


def hashes(source, **folds):
    return rows_fingerprint(load_data(Given(source), FoldSettings(check=False, **folds)))


FORMS = {
    "tensors": lambda numbers: TensorDataset(torch.tensor(numbers)),
    "pairs": lambda numbers: [(np.full(2, number), 0) for number in numbers],
    "text": lambda numbers: [{"text": f"row {number}"} for number in numbers],
    "ragged": lambda numbers: [torch.full((1 + index % 3,), number) for index, number in enumerate(numbers)],
}


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from(list(FORMS)), st.sampled_from(["train", "val", "test", "other"]), st.integers(0, 299))
def test_one_edited_row_of_any_set_is_seen_in_that_set(form, name, row):
    def source(edited):
        sets = {
            one: FORMS[form]([-1 if edited and (one, index) == (name, row) else first + index for index in range(300)])
            for one, first in {"train": 0, "val": 300, "test": 600, "other": 900}.items()
        }
        return Rows(sets["train"], val={"val": sets["val"], "other": sets["other"]}, test=sets["test"])

    before = hashes(source(False))
    assert changed_sets(before, hashes(source(False))) == []
    (found,) = changed_sets(before, hashes(source(True)))
    assert f"for {name} have changed" in found


def test_the_same_rows_split_in_another_way_are_seen():
    rows = Rows(FORMS["tensors"](range(50)))
    assert changed_sets(hashes(rows), hashes(rows, seed=1)) == ["the rows are split in another way"]


def test_a_reading_that_ran_out_of_time_agrees_with_a_whole_one(monkeypatch):
    rows = Rows(FORMS["pairs"](range(2000)))
    whole = hashes(rows)
    monkeypatch.setattr(row_fingerprints, "READING_SECONDS", 0)
    short = hashes(rows)
    assert len(short["train"]) < len(whole["train"])
    assert changed_sets(whole, short) == changed_sets(short, whole) == []


@pytest.mark.parametrize("noise", [lambda: float(torch.rand(())), lambda: np.random.default_rng().random()])
def test_augmented_training_rows_are_no_change(noise):
    class Augmented(list):
        def __getitem__(self, index):
            return index + noise()

    rows = Rows(Augmented(range(100)), val=FORMS["tensors"](range(10)))
    assert changed_sets(hashes(rows), hashes(rows)) == []


def test_a_streams_draws_may_differ_by_rounding_and_no_more():
    def scaled(factor):
        return hashes(Stream(lambda size, generator: factor * torch.randn(size, 3, generator=generator)))

    assert changed_sets(scaled(1), scaled(1 + 2e-7)) == []
    assert len(changed_sets(scaled(1), scaled(1.001))) == 2


@pytest.mark.parametrize("read_bytes", [10**6, 500])
def test_one_edited_byte_is_seen_anywhere_in_a_file_that_is_too_large_for_the_sample(tmp_path, monkeypatch, read_bytes):
    for name, value in {"CHUNK_BYTES": 10, "SAMPLE_BYTES": 100, "READ_BYTES": read_bytes}.items():
        monkeypatch.setattr(file_fingerprints, name, value)
    file = tmp_path / "data.hdf5"
    file.write_bytes(bytes(1000))
    os.utime(file, (0, 0))
    before = content_of(Location(str(file)))
    assert before.matches(content_of(Location(str(file))))
    for place in range(0, 1000, 37):
        file.write_bytes(bytes(place) + b"x" + bytes(999 - place))
        assert not before.matches(content_of(Location(str(file))))
    file.write_bytes(bytes(1000))
    assert before.matches(content_of(Location(str(file)))) == (read_bytes > 1000)
