"""The files that a user takes away: ONNX, `torch.export` programs, and folders for transformers and peft."""
