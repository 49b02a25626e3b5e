from dataclasses import replace

import gemmi
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.transform import Rotation

from trainables import SettingError, check_task, fit, load_model
from trainables.tasks.variants import Variants, esm
from trainables.tasks.variants.graph import DISTANCE_BINS, edges
from trainables.tasks.variants.proteins import AMINO_ACIDS, Protein
from trainables.tasks.variants.structures import read_frames
from trainables.tasks.variants.tokens import SITE, tokenize

SEQUENCE = "MKTAYIGKQRQISFVDSHWE"
PROTEIN = Protein("p", SEQUENCE, 101)


def backbone():
    """(residues, 3 atoms, 3) on a helix, shaken so that no two distances are equal."""
    turns = np.radians(100) * (np.arange(3 * len(SEQUENCE)) / 3)
    helix = np.stack([2.3 * np.cos(turns), 2.3 * np.sin(turns), 0.86 * turns], axis=1)
    return (helix + np.random.default_rng(0).normal(0, 0.1, helix.shape)).reshape(-1, 3, 3)


def pdb(sequence=SEQUENCE, atoms=None, skip=(), chain="A", first=1):
    atoms, lines = backbone() if atoms is None else atoms, []
    for index, letter in enumerate(sequence):
        name = gemmi.expand_one_letter(letter, gemmi.ResidueKind.AA)
        for atom, (x, y, z) in zip(("N", "CA", "C"), atoms[index], strict=True):
            if index not in skip:
                place = f"{chain}{index + first:4}    {x:8.3f}{y:8.3f}{z:8.3f}"
                lines.append(f"ATOM  {len(lines) + 1:5}  {atom:3} {name} {place}  1.00  0.00           {atom[0]}\n")
    return "".join(lines)


def frames_of(tmp_path, text, protein=PROTEIN):
    (tmp_path / "s.pdb").write_text(text, newline="")
    return read_frames(tmp_path / "s.pdb", [protein])


@pytest.fixture
def task(tmp_path):
    (tmp_path / "w.fasta").write_text(f">p first_position=101\n{SEQUENCE}\n")
    (tmp_path / "p.pdb").write_text(pdb())
    variants = [f"{old}{101 + index}{new}" for index, old in enumerate(SEQUENCE) for new in "LP*"]
    scores = np.random.default_rng(0).normal(size=len(variants))
    pd.DataFrame({"variant": variants, "score": scores}).to_csv(tmp_path / "t.csv", index=False)
    files = {"path": tmp_path / "t.csv", "wild_types": tmp_path / "w.fasta", "structures": tmp_path}
    return Variants(**files, window=8, width=8, radius=7)


@pytest.fixture(scope="module")
def esm_folder(tmp_path_factory):
    from transformers import EsmConfig, EsmForMaskedLM, EsmTokenizer

    folder = tmp_path_factory.mktemp("esm")
    (folder / "vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *AMINO_ACIDS[::-1], "<mask>"]))
    EsmTokenizer(str(folder / "vocab.txt")).save_pretrained(folder)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    tokens = {"vocab_size": 25, "pad_token_id": 1, "mask_token_id": 24}
    torch.manual_seed(0)
    config = EsmConfig(**sizes, **tokens, position_embedding_type="rotary", initializer_range=0.5)
    EsmForMaskedLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_predictions_survive_rotating_and_moving_the_structure_but_not_mirroring_it(task, tmp_path):
    run, table = fit(task, {"steps": 10, "lr": 1e-2}), pd.DataFrame({"variant": ["WT", "K102L", "T103P,H118L"]})

    def predictions(atoms):
        (tmp_path / "p.pdb").write_text(pdb(atoms=atoms))
        state = run.state | {"frames": task.data().dataset.layout["frames"]}
        model = task.model(state).eval()
        model.load_state_dict(run.model.state_dict())
        return model(task.inputs(table, state)[0])["score"].detach()

    before, rotation = predictions(backbone()), Rotation.random(rng=0).as_matrix()
    # A PDB file rounds coordinates to 0.001 ångströms.
    torch.testing.assert_close(predictions(backbone() @ rotation + [40, -7, 300]), before, atol=3e-4, rtol=0)
    assert (predictions(-backbone()) - before).abs().max() > 3e-3


def test_a_window_holds_the_nearest_residues_and_edges_join_near_ones_and_the_star(tmp_path):
    frames = torch.from_numpy(frames_of(tmp_path, pdb()))
    apart = (frames[:, None, 0] - frames[:, 0]).norm(dim=-1)
    tokens = tokenize([(PROTEIN, ((9, "A"),))], [PROTEIN], {}, 12, frames)
    sites = tokens[0, :, SITE].long()
    assert sites.tolist() == apart[9].argsort()[:12].tolist()
    graph = edges(tokens, frames, radius=7)
    expected = (apart[sites][:, sites] < 7) | ((sites[:, None] - sites).abs() <= 1)
    expected[0], expected[:, 0] = True, True
    assert torch.equal(graph.strength[0] > 0, expected) and not expected.all()
    direction = frames[9, 1:] @ (frames[sites[1], 0] - frames[9, 0]) / apart[9, sites[1]]
    torch.testing.assert_close(graph.features[0, 0, 1, DISTANCE_BINS : DISTANCE_BINS + 3], direction)


def test_numbering_tags_other_chains_and_the_format_do_not_matter(tmp_path):
    clean = frames_of(tmp_path, pdb())
    structure = gemmi.read_structure(str(tmp_path / "s.pdb"))
    structure.setup_entities()
    structure.make_mmcif_document().write_file(str(tmp_path / "s.cif"))
    np.testing.assert_array_equal(read_frames(tmp_path / "s.cif", [PROTEIN]), clean)
    tagged = np.concatenate([backbone()[:3] - [0, 0, 4.5], backbone()])
    for text in (
        pdb(first=-5).replace("\n", "\r\n"),
        pdb("GSH" + SEQUENCE, tagged),
        pdb("WWPPWWPP", chain="B") + "TER\n" + pdb(),
        pdb().replace("MET", "MSE"),
    ):
        np.testing.assert_array_equal(frames_of(tmp_path, text), clean)


def test_missing_residues_are_named_and_the_others_keep_their_places(task, tmp_path):
    clean = frames_of(tmp_path, pdb())
    with pytest.warns(UserWarning, match="lacks 4 of the 20 residues of p, first at position 101"):
        gapped = frames_of(tmp_path, pdb(skip=(0, 8, 9, 19)))
    assert np.flatnonzero(~gapped.any((1, 2))).tolist() == [0, 8, 9, 19]
    np.testing.assert_array_equal(gapped[10:19, 1:], clean[10:19, 1:])
    with pytest.warns(UserWarning, match="lacks 4"):
        assert np.isfinite(fit(replace(task, structures=tmp_path / "s.pdb"), {"steps": 2}).score)


@pytest.mark.parametrize("index", [0, 6, 19])
def test_another_residue_is_refused_by_position(tmp_path, index):
    with pytest.raises(SettingError, match=f"CYS {index + 1} where p has {SEQUENCE[index]} at position {101 + index}"):
        frames_of(tmp_path, pdb(SEQUENCE[:index] + "C" + SEQUENCE[index + 1 :]))


def test_other_faults_of_a_structure_are_refused(task, tmp_path):
    with pytest.raises(SettingError, match="from ARG 10 on that p lacks after position 109"):
        frames_of(tmp_path, pdb(), Protein("p", SEQUENCE.replace("R", ""), 101))
    with pytest.raises(SettingError, match="no protein chain|not a PDB"):
        frames_of(tmp_path, "variant,score\n")
    with pytest.raises(SettingError, match="Give a full backbone"):
        frames_of(tmp_path, "".join(line for line in pdb().splitlines(keepends=True) if " CA " in line))
    with pytest.raises(SettingError, match="needs one file named q.pdb"):
        read_frames(tmp_path, [Protein("q", SEQUENCE)])
    with pytest.raises(SettingError, match="task.radius=7 needs task.structures"):
        replace(task, structures=None)


def test_log_odds_are_those_of_the_masked_site_and_are_computed_once(esm_folder, monkeypatch):
    found = esm.residue_tables(esm_folder, [PROTEIN], features=True)
    tokenizer, model = esm.load_esm(esm_folder, head=True)
    logits = model(**tokenizer(SEQUENCE[:4] + "<mask>" + SEQUENCE[5:], return_tensors="pt")).logits[0, 5]
    new, old = tokenizer.convert_tokens_to_ids(["W", "Y"])
    torch.testing.assert_close(found["log_odds"][4, AMINO_ACIDS.index("W")], logits[new] - logits[old])
    monkeypatch.setattr(esm, "load_esm", None)
    torch.testing.assert_close(esm.residue_tables(esm_folder, [PROTEIN], features=True), found)
    monkeypatch.setattr(esm, "MOST_BYTES", 1900)
    with pytest.raises(SettingError, match="task.esm_use=log_odds"):
        esm.residue_tables(esm_folder, [PROTEIN], features=True)


def test_a_long_protein_is_read_in_pieces(esm_folder, monkeypatch):
    monkeypatch.setattr(esm, "LONGEST", 8)
    pieces = [PROTEIN, Protein("middle", SEQUENCE[6:14]), Protein("end", SEQUENCE[12:])]
    whole, middle, end = esm.residue_tables(esm_folder, pieces, features=False)["log_odds"].split([20, 8, 8])
    assert torch.equal(whole[8:12], middle[2:6]) and torch.equal(whole[16:], end[4:])


def test_the_graph_form_keeps_the_contract_and_predicts_without_its_files(task, esm_folder, tmp_path):
    task = replace(task, esm=esm_folder, site_dropout=0.2)
    check_task(task)
    run = fit(task, {"steps": 2})
    run.save(tmp_path / "m.safetensors")
    tokens = next(run.data["val"].batches(5))[0]
    model = load_model(replace(task, esm="gone", structures=tmp_path / "gone"), tmp_path / "m.safetensors")
    torch.testing.assert_close(torch.export.export(model, (tokens,)).module()(tokens), run.model(tokens))
    with torch.no_grad():
        assert "one-hot ridge with log-odds" in set(task.report(run.model, run.data)["baselines"].model)


def test_esm_as_the_trunk_reads_the_mutated_sequence_and_adapts_by_lora(task, esm_folder):
    task = replace(task, esm=esm_folder, esm_use="trunk")
    run = fit(task, {"steps": 4, "lora": ["query", "value"], "unfreeze": ["trunk", "head", "sites"]})
    tokenizer, base = esm.load_esm(esm_folder, head=False)
    before, after = base.state_dict(), run.model.esm.model.state_dict()
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"query", "value"}
    table = pd.DataFrame({"variant": ["K102L,H118P"]})
    (tokens,) = task.inputs(table, run.state)
    expected = run.model.esm.model(**tokenizer("MLTAYIGKQRQISFVDSPWE", return_tensors="pt")).last_hidden_state
    torch.testing.assert_close(run.model.esm(tokens), expected[:, tokens[0, :, SITE] + 1])
    layers = task.explain(run.model, table, run.state)["layer_attention"].layer
    assert set(layers) == {"esm.0", "esm.1", "blocks.0", "blocks.1"}


@pytest.mark.parametrize("graph", [True, False])
def test_each_layers_attention_is_exported_by_position(task, graph):
    task = task if graph else replace(task, structures=None, radius=Variants.radius)
    run = fit(task, {"steps": 1})
    found = task.explain(run.model, pd.DataFrame({"variant": ["R110L"]}), run.state)["layer_attention"]
    sums = found.groupby(["layer", "head", "position"]).attention.sum()
    np.testing.assert_allclose(sums, np.ones(2 * 2 * 8), rtol=1e-5)
    assert len(found.query("attended == 110")) == 2 * 2 * 8
    assert (len(found) < 2 * 2 * 8 * 8) == graph


def test_a_model_that_is_no_esm_is_refused(task, tmp_path):
    with pytest.raises(SettingError, match="did not load"):
        replace(task, esm=str(tmp_path)).data()
