"""What the oldest or the newest supported libraries cannot do."""

from importlib.metadata import version

import pytest
import torch

IS_TRANSFORMERS_4 = version("transformers").startswith("4.")
exports_a_language_model = pytest.mark.skipif(IS_TRANSFORMERS_4, reason="torch.export cannot trace its causal masks")
adapts_attention = pytest.mark.skipif(
    version("peft").startswith("0.18."), reason="its MultiheadAttention adds the adapter of out_proj twice"
)
imports_gpytorch = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="it needs TorchScript")
