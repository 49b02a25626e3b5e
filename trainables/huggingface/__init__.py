"""Models from transformers and peft. Neither library is needed until a task uses it, or a LoRA run is exported."""
