"""ESM-2: what it says about each residue of a wild type, computed once, and the model itself as a trunk."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from trainables import SettingError
from trainables.errors import import_extra
from trainables.storage import Location
from trainables.tasks.variants.proteins import AMINO_ACIDS, Protein
from trainables.tasks.variants.tokens import LETTERS, NEW, SITE, WILD, first_sites

LONGEST = 1022
"""The most residues that ESM-2 was trained on."""
MASK_SPACING = 24
"""Residues this far apart are masked in the same pass, so that a protein of any length takes this many."""
MOST_BYTES = 64 * 2**20
"""The results are saved in the header of each weight file, which safetensors limits to 100 MB of text."""


def load_esm(name: str, head: bool) -> tuple[Any, Any]:
    """The tokenizer and the model, with or without its masked-residue head."""
    transformers = import_extra("transformers", "proteins", "task.esm")
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        if config.model_type != "esm":
            raise ValueError(f"it is a {config.model_type} model")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        # Only eager attention can return its weights.
        options = {} if head else {"attn_implementation": "eager"}
        model, loading = transformers.EsmForMaskedLM.from_pretrained(name, output_loading_info=True, **options)
        if lacking := [key for key in loading["missing_keys"] if "contact_head" not in key]:
            raise ValueError(f"it has no weights for {min(lacking)}")
    except (OSError, ValueError, TypeError) as error:
        raise SettingError(
            f"task.esm={name} did not load: {str(error).splitlines()[0].rstrip('.')}. Give the name of an ESM-2 model, "
            "such as facebook/esm2_t6_8M_UR50D, or the absolute path of its folder."
        ) from None
    return tokenizer, model.float() if head else model.esm.float()


def residue_tables(name: str, proteins: Sequence[Protein], features: bool) -> dict[str, Tensor]:
    """For the residues of all the proteins: `log_odds` of each amino acid over the wild type's, and `esm_features`."""
    wanted = ("log_odds", "esm_features") if features else ("log_odds",)
    loaded = None
    tables = []
    size = 0
    for protein in proteins:
        file = _cache_file(name, protein.sequence)
        if not file.exists():
            loaded = loaded or load_esm(name, head=True)
            file.write(safetensors.torch.save(_scan(*loaded, protein.sequence)))
        found = safetensors.torch.load(file.read())
        tables.append({key: found[key] for key in wanted})
        size = size or sum(found[key][0].nbytes for key in wanted) * first_sites(proteins)[-1]
        if size > MOST_BYTES:
            way_out = "Set task.esm_use=log_odds, or use" if features else "Use"
            raise SettingError(
                f"What task.esm={name} gives for these proteins takes {size >> 20} MiB, and a weight file holds "
                f"{MOST_BYTES >> 20}. {way_out} fewer task.proteins."
            )
    return {key: torch.cat([table[key] for table in tables]) for key in wanted}


def _cache_file(name: str, sequence: str) -> Location:
    """A model in a folder is known by its files' sizes and times, so that replacing it is noticed."""
    files = sorted(Path(name).iterdir()) if Path(name).is_dir() else []
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    key = hashlib.sha256(repr((name, stamps, MASK_SPACING, sequence)).encode()).hexdigest()[:32]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Location(str(cache / "sweep-and-prune" / "esm" / f"{key}.safetensors"))


@torch.no_grad()
def _scan(tokenizer: Any, model: Any, sequence: str) -> dict[str, Tensor]:
    """A protein longer than `LONGEST` is read in overlapping pieces, of which the middles are kept."""
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    ids = torch.tensor(tokenizer.convert_tokens_to_ids(list(sequence)))
    step = LONGEST if len(ids) <= LONGEST else LONGEST // 2
    log_odds = []
    features = []
    for start in range(0, len(ids), step):
        first = max(0, min(start - LONGEST // 4, len(ids) - LONGEST))
        odds, states = _scan_piece(tokenizer, model, ids[first : first + LONGEST])
        log_odds.append(odds[start - first :][:step])
        features.append(states[start - first :][:step])
    return {"log_odds": torch.cat(log_odds), "esm_features": torch.cat(features).half()}


def _scan_piece(tokenizer: Any, model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    def framed(residues: Tensor) -> Tensor:
        return torch.tensor([[tokenizer.cls_token_id, *residues.tolist(), tokenizer.eos_token_id]], device=model.device)

    logits = torch.empty(len(ids), model.config.vocab_size)
    for first in range(min(MASK_SPACING, len(ids))):
        hidden = torch.arange(first, len(ids), MASK_SPACING)
        logits[hidden] = model(framed(ids.index_fill(0, hidden, tokenizer.mask_token_id))).logits[0].cpu()[hidden + 1]
    log_odds = logits[:, tokenizer.convert_tokens_to_ids(list(AMINO_ACIDS))] - logits.gather(1, ids[:, None])
    return log_odds, model.esm(framed(ids)).last_hidden_state[0, 1:-1].cpu()


class EsmTrunk(nn.Module):
    """ESM-2 on each variant's whole sequence."""

    letters: Tensor
    sequences: Tensor
    owners: Tensor
    places: Tensor

    def __init__(self, name: str, proteins: Sequence[Protein]) -> None:
        super().__init__()
        tokenizer, self.model = load_esm(name, head=False)
        self.model.contact_head.requires_grad_(False)
        self.width = self.model.config.hidden_size
        self.padding = tokenizer.pad_token_id
        ids = tokenizer.convert_tokens_to_ids
        rows = [torch.tensor(ids([tokenizer.cls_token, *p.sequence, tokenizer.eos_token])) for p in proteins]
        lengths = [len(protein.sequence) for protein in proteins]
        for key, values in {
            "letters": torch.tensor(ids(list(LETTERS))),
            "sequences": nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=self.padding),
            "owners": torch.arange(len(proteins)).repeat_interleave(torch.tensor(lengths)),
            "places": torch.cat([torch.arange(1, length + 1) for length in lengths]),
        }.items():
            self.register_buffer(key, values, persistent=False)

    def forward(self, tokens: Tensor, maps: dict[str, Tensor] | None = None) -> Tensor:
        """The features (batch, tokens, width) of the tokens' residues. `maps` receives the attention among them."""
        # Padding tokens are sent to place 0, the start token, and leave it as it is.
        places = self.places[tokens[..., SITE]].masked_fill(tokens[..., WILD] == 0, 0)
        ids = self.sequences[self.owners[tokens[:, 0, SITE]]]
        letters = torch.where(tokens[..., NEW] > 0, self.letters[tokens[..., NEW]], ids.gather(1, places))
        ids = ids.scatter(1, places, letters)
        found = self.model(ids, attention_mask=(ids != self.padding).long(), output_attentions=maps is not None)
        rows = torch.arange(tokens.shape[0], device=tokens.device)[:, None]
        if maps is not None:
            for number, attention in enumerate(found.attentions):
                among = attention[rows[..., None], :, places[:, :, None], places[:, None]]
                maps[f"esm.{number}"] = among.permute(0, 3, 1, 2)
        return found.last_hidden_state[rows, places]
