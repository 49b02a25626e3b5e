"""Other people's architectures, tiny and with random weights, as a user's task."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn

from trainables import Rows, Task

ROWS, WORDS, LENGTH, CLASSES = 12, 40, 8, 3


def tokens():
    return torch.randint(3, WORDS, (ROWS, LENGTH))


def classes():
    return torch.arange(ROWS) % CLASSES


def next_tokens():
    text = tokens()
    return {"input_ids": text, "labels": text}


def padded_texts():
    mask = (torch.arange(LENGTH) < LENGTH - torch.arange(ROWS)[:, None] % 3).long()
    return {"input_ids": tokens() * mask, "attention_mask": mask, "labels": classes()}


def translations():
    return {"input_ids": tokens(), "labels": tokens()[:, :5]}


def labelled(name, *shape):
    return lambda: {name: torch.randn(ROWS, *shape), "labels": classes()}


def transcripts():
    return {"input_features": torch.randn(ROWS, 6, 16), "labels": tokens()[:, :5]}


def stock(name, **config):
    def build(deep=False):
        kind = getattr(transformers, name)
        return kind(kind.config_class(**deeper(config) if deep else config))

    return build


def deeper(config):
    """The same config with three blocks in each stack."""
    counts = ("n_layer", "n_layers", "num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers")
    changes = {name: 3 for name in counts if name in config}
    return config | changes | ({"depths": [3] * len(config["depths"])} if "depths" in config else {})


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(4, 16, batch_first=True, **options)
        self.head = nn.Linear(32 if self.rnn.bidirectional else 16, CLASSES)

    def forward(self, x):
        return self.head(self.rnn(x)[0].mean(1))


class Translator(nn.Module):
    def __init__(self, deep=False):
        super().__init__()
        self.lift, self.head = nn.Linear(4, 16), nn.Linear(16, CLASSES)
        self.transformer = nn.Transformer(16, 4, 3 if deep else 1, 3 if deep else 1, 24, batch_first=True)

    def forward(self, x):
        return self.head(self.transformer(self.lift(x), self.lift(x[:, :3])).mean(1))


class UNet(nn.Module):
    def __init__(self, deep=False):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 12, 3, padding=1), nn.ConvTranspose2d(12, 8, 2, 2))
        self.last = nn.Conv2d(16, CLASSES, 1)

    def forward(self, x):
        skipped = self.first(x)
        return self.last(torch.cat([skipped, self.middle(skipped)], dim=1)).mean((2, 3))


@dataclass(frozen=True)
class Architecture:
    """`lora` is a pattern for `train.lora`."""

    kind: str
    build: Callable[[bool], nn.Module]
    columns: Callable[[], dict]
    lora: str


TEXT = {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LAYER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 24}
DECODER = TEXT | LAYER | {"max_position_embeddings": 16}
ENCODER = DECODER | {"num_labels": CLASSES}
VISION = {"image_size": 8, "num_labels": CLASSES}
STAGES = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": CLASSES}
TWO_SIDES = TEXT | {"d_model": 16, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    TWO_SIDES |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 24}
IMAGES, SERIES = labelled("pixel_values", 3, 8, 8), labelled("x", 5, 4)

ZOO = {
    "GPT-2": Architecture(
        "decoder",
        stock("GPT2LMHeadModel", **TEXT, n_embd=16, n_layer=2, n_head=4, n_positions=16),
        next_tokens,
        "c_attn",
    ),
    "Llama": Architecture(
        "decoder, grouped queries, gated MLP",
        stock("LlamaForCausalLM", **DECODER, num_key_value_heads=2),
        next_tokens,
        "q_proj",
    ),
    "Qwen3": Architecture(
        "decoder, norms inside heads",
        stock("Qwen3ForCausalLM", **DECODER, num_key_value_heads=2, head_dim=8),
        next_tokens,
        "q_proj",
    ),
    "Gemma": Architecture(
        "decoder, one key head",
        stock("GemmaForCausalLM", **DECODER, num_key_value_heads=1, head_dim=8),
        next_tokens,
        "q_proj",
    ),
    "GPT-NeoX": Architecture(
        "decoder, fused projections", stock("GPTNeoXForCausalLM", **DECODER | {"hidden_size": 32}), next_tokens, "dense"
    ),
    "BERT": Architecture("encoder", stock("BertForSequenceClassification", **ENCODER), padded_texts, "query"),
    "DistilBERT": Architecture(
        "encoder",
        stock(
            "DistilBertForSequenceClassification",
            **TEXT,
            max_position_embeddings=16,
            dim=16,
            n_layers=1,
            n_heads=4,
            hidden_dim=24,
            num_labels=3,
        ),
        padded_texts,
        "q_lin",
    ),
    "T5": Architecture(
        "encoder-decoder",
        stock(
            "T5ForConditionalGeneration",
            **TEXT,
            d_model=16,
            d_kv=4,
            d_ff=24,
            num_layers=1,
            num_heads=4,
            decoder_start_token_id=0,
        ),
        translations,
        "q",
    ),
    "BART": Architecture(
        "encoder-decoder",
        stock("BartForConditionalGeneration", **TWO_SIDES, max_position_embeddings=16),
        translations,
        "q_proj",
    ),
    "ViT": Architecture(
        "vision transformer", stock("ViTForImageClassification", **LAYER, **VISION, patch_size=4), IMAGES, "attention"
    ),
    "Swin": Architecture(
        "vision transformer, windows",
        stock(
            "SwinForImageClassification", **VISION, patch_size=2, embed_dim=16, depths=[1], num_heads=[4], window_size=2
        ),
        IMAGES,
        "attention",
    ),
    "ResNet": Architecture(
        "convolutional, residual", stock("ResNetForImageClassification", **STAGES), IMAGES, "encoder"
    ),
    "RegNet": Architecture(
        "convolutional, grouped", stock("RegNetForImageClassification", **STAGES, groups_width=8), IMAGES, "encoder"
    ),
    "ConvNeXt": Architecture(
        "convolutional, depthwise",
        stock(
            "ConvNextForImageClassification", **VISION, patch_size=2, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]
        ),
        IMAGES,
        "pwconv1",
    ),
    "wav2vec 2.0": Architecture(
        "audio, weight norm",
        stock(
            "Wav2Vec2ForSequenceClassification",
            **LAYER,
            conv_dim=[8, 8],
            conv_kernel=[4, 3],
            conv_stride=[2, 2],
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
            classifier_proj_size=8,
            mask_time_length=2,
            num_labels=CLASSES,
        ),
        labelled("input_values", 64),
        "q_proj",
    ),
    "Whisper": Architecture(
        "audio, encoder-decoder",
        stock(
            "WhisperForConditionalGeneration",
            **TWO_SIDES,
            num_mel_bins=6,
            max_source_positions=8,
            max_target_positions=8,
            begin_suppress_tokens=None,
        ),
        transcripts,
        "q_proj",
    ),
    "Mamba": Architecture(
        "state-space",
        stock("MambaForCausalLM", **TEXT, hidden_size=16, state_size=4, num_hidden_layers=1, use_cache=False),
        next_tokens,
        "in_proj",
    ),
    "nn.LSTM": Architecture(
        "recurrent, two layers, both ways",
        lambda deep: Recurrent(nn.LSTM, num_layers=2, bidirectional=True),
        SERIES,
        "head",
    ),
    "nn.GRU": Architecture("recurrent", lambda deep: Recurrent(nn.GRU), SERIES, "head"),
    "nn.Transformer": Architecture("encoder-decoder", Translator, SERIES, "self_attn"),
    "U-Net": Architecture("convolutional, skips, transposed", UNet, labelled("x", 3, 8, 8), "middle"),
}


@dataclass(frozen=True)
class Borrowed(Task):
    """What a user writes: no `predict`, and dict batches."""

    name: str
    deep: bool = False

    def data(self):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            columns = ZOO[self.name].columns()
        rows = [{key: column[row] for key, column in columns.items()} for row in range(ROWS)]
        return Rows(rows[:8], val=rows[8:])

    def model(self, state):
        return ZOO[self.name].build(self.deep)

    def loss(self, model, batch):
        if "x" in batch:
            return nn.functional.cross_entropy(model(batch["x"]), batch["labels"])
        return model(**batch).loss
