"""Tasks around tiny transformers models, written as their users write them."""

from dataclasses import dataclass

import torch
import transformers
from torch import nn

from trainables import Rows, Task

VOCABULARY = 24
BERT = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4}


def gpt2():
    sizes = {"vocab_size": VOCABULARY, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def bert_config():
    return transformers.BertConfig(**BERT, num_hidden_layers=1, max_position_embeddings=16)


def counting(rows=40):
    """Runs of consecutive tokens, 4 to 10 long."""
    return [1 + (row + torch.arange(4 + row % 7)) % (VOCABULARY - 1) for row in range(rows)]


def padded(rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels})


def labelled(rows):
    batch = padded(rows)
    batch["labels"] = batch.input_ids[:, 0] % 3
    return batch


@dataclass(frozen=True)
class Language(Task):
    pretrained: str | None = None
    own_adapter: bool = False

    def data(self):
        return Rows(counting(), collate=padded)

    def model(self, state):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.pretrained) if self.pretrained else gpt2()
        if self.own_adapter:
            import peft

            return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
        return model

    def loss(self, model, batch):
        return model(**batch).loss


@dataclass(frozen=True)
class Classes(Language):
    """A pretrained encoder gets a new head."""

    def data(self):
        return Rows(counting(), collate=labelled)

    def model(self, state):
        return transformers.AutoModelForSequenceClassification.from_pretrained(
            self.pretrained, num_labels=3, dtype="auto"
        )

    def score(self, predictions, targets):
        return {"accuracy": (predictions.argmax(1) == targets).float().mean()}


@dataclass(frozen=True)
class NewHead(Classes):
    """The head is replaced by hand, so the config still says two classes."""

    def model(self, state):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(self.pretrained)
        model.classifier = nn.Linear(BERT["hidden_size"], 3)
        return model

    def loss(self, model, batch):
        return nn.functional.cross_entropy(self.predict(model, batch), batch["labels"])


class Pooled(nn.Module):
    def __init__(self, pretrained):
        super().__init__()
        self.body = transformers.AutoModel.from_pretrained(pretrained, add_pooling_layer=False)
        self.head = nn.Linear(BERT["hidden_size"], 3)

    def forward(self, input_ids, attention_mask):
        return self.head(self.body(input_ids, attention_mask=attention_mask).last_hidden_state[:, 0])


@dataclass(frozen=True)
class Wrapped(NewHead):
    def model(self, state):
        return Pooled(self.pretrained)


@dataclass(frozen=True)
class DeepHead(NewHead):
    def model(self, state):
        model = super().model(state)
        model.classifier = nn.Sequential(nn.Tanh(), model.classifier)
        return model


@dataclass(frozen=True)
class Llama(Language):
    def model(self, state):
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
        )
