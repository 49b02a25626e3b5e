"""A script for transformers' Trainer. A tiny BERT learns whether a sequence holds more high tokens than low ones."""

import argparse

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

import trainables


def sequences(count, seed):
    tokens = torch.randint(1, 5, (count, 9), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": int((row > 2).sum() > 4)} for row in tokens]


def main(learning_rate, epochs, seed, output_dir):
    set_seed(seed)
    config = BertConfig(vocab_size=5, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    arguments = TrainingArguments(
        output_dir,
        learning_rate=learning_rate,
        num_train_epochs=epochs,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=64,
        eval_strategy="epoch",
        report_to="none",
        save_strategy="epoch",
        load_best_model_at_end=True,
        seed=seed,
    )
    model = BertForSequenceClassification(config)
    trainer = Trainer(model, arguments, train_dataset=sequences(256, 0), eval_dataset=sequences(64, 1))
    trainables.attach(trainer)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--learning-rate", type=float, default=0.003)
    parser.add_argument("--epochs", type=int, default=9)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", default="output")
    main(**vars(parser.parse_args()))
