"""Recognising the classes of transformers and peft, without importing either library."""
