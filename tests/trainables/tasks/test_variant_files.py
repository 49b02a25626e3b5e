from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainables import SettingError
from trainables.tasks.variants.files import read_contacts, read_features, read_variants
from trainables.tasks.variants.proteins import Protein, parse_variant, read_fasta
from trainables.tasks.variants.tokens import CONTACT, LETTERS, NEW, OFFSET, SITE, WILD, tokenize

SCANS = Path(__file__).parents[4] / "shared/data/variants"
ONE, TWO = Protein("one", "MAKLVDEFGH", 10), Protein("two", "PQR")


@pytest.mark.parametrize(
    "text", ["A11G,L13*", "L13*:A11G", "a11g l13x", "p.[Ala11Gly;Leu13Ter]", "p.A11G+p.L13*", "A11G; K12K; L13*"]
)
def test_notations_agree(text):
    assert parse_variant(text, ONE) == ((1, "G"), (3, "*"))


@pytest.mark.parametrize("text", ["WT", "p.=", "p.Ala11="])
def test_the_wild_type_has_no_mutations(text):
    assert parse_variant(text, ONE) == ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("K11G", "one has A at position 11, not K"),
        ("A9G", "runs from 10 to 19"),
        ("A11G,A11C", "changed twice"),
        ("A11del", "not a substitution"),
        ("", "Write WT"),
    ],
)
def test_bad_variants_are_refused_with_their_line(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(f'variant,score\nM10A,1\n"{text}",2\n')
    with pytest.raises(SettingError, match=f"line 3.*{message}"):
        read_variants(tmp_path / "t.csv", [ONE], ["score"])


def test_a_shifted_numbering_is_named(tmp_path):
    (tmp_path / "t.csv").write_text("Mutant,score\nM1A,1\nK3A,2\n")
    with pytest.raises(SettingError, match=r"first_position=1\."):
        read_variants(tmp_path / "t.csv", [ONE], ["score"])


def test_fasta_as_people_save_it(tmp_path):
    (tmp_path / "w.fa").write_bytes(
        ">one a note first_position=10\r\nmaklv \r\n\r\nDEFGH\r\n> two\r\nPQR".encode("utf-16")
    )
    assert read_fasta(tmp_path / "w.fa") == [ONE, TWO]
    (tmp_path / "w.fa").write_text(">one\nMA-K\n")
    with pytest.raises(SettingError, match="line 2"):
        read_fasta(tmp_path / "w.fa")


def test_a_folder_names_proteins_by_file_or_column(tmp_path):
    (tmp_path / "ONE.tsv").write_text("variant\tScore\nM10A\t1\n")
    (tmp_path / "mixed.csv").write_text("protein,variant,score\ntwo,P1A,2\none,A11C,3\n")
    table, variants = read_variants(tmp_path, [ONE, TWO], ["score"], only=[ONE])
    assert (list(table["score"]), variants) == ([1, 3], [(ONE, ((0, "A"),)), (ONE, ((1, "C"),))])


def test_features_follow_positions_and_not_the_files_order(tmp_path):
    (tmp_path / "f.csv").write_text("position,burial\n3,0.5\n1,0.25\n2,1\n")
    assert read_features(tmp_path / "f.csv", [TWO], [TWO]).tolist() == [[0.25], [1], [0.5]]
    (tmp_path / "f.csv").write_text("position,burial\n3,0.5\n1,0.25\n")
    with pytest.raises(SettingError, match="such as two 2"):
        read_features(tmp_path / "f.csv", [TWO], [TWO])


def test_a_window_takes_neighbours_then_contacts(tmp_path):
    (tmp_path / "one.csv").write_text("position_1,position_2\n19,12\n")
    contacts = read_contacts(tmp_path / "one.csv", [TWO, ONE])
    tokens = tokenize([(ONE, ((2, "W"),)), (TWO, ((0, "A"),))], [TWO, ONE], contacts, window=5)
    assert ["".join(LETTERS[letter] for letter in row) for row in tokens[..., WILD]] == ["KALHM", "PQR.."]
    assert tokens[0, :, OFFSET].tolist() == [8, 7, 9, CONTACT, 6]
    assert tokens[0, :, SITE].tolist() == [5, 4, 6, 12, 3]


@settings(derandomize=True, deadline=None)
@given(changes=st.dictionaries(st.integers(0, 9), st.sampled_from("WY*"), max_size=4), window=st.integers(4, 12))
def test_a_window_holds_every_mutation_and_no_residue_twice(changes, window):
    [row] = tokenize([(ONE, tuple(sorted(changes.items())))], [ONE], {}, window).tolist()
    assert {token[SITE]: LETTERS[token[NEW]] for token in row if token[NEW]} == changes
    assert len({token[SITE] for token in row}) == min(window, 10)


@pytest.mark.skipif(not SCANS.exists(), reason="the scans are not beside the checkout")
def test_a_published_scan_fits_its_wild_type():
    table, variants = read_variants(SCANS / "pab1.tsv", read_fasta(SCANS / "wild_types.fasta"), ["score"])
    assert [len(mutations) for _, mutations in variants] == list(table["num_mutations"])
