"""Effects of protein variants: PreMode (doi 10.1038/s41467-025-62318-4)."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainables.tasks.variants.task import Variants

__all__ = ["Variants"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the file readers can be imported without torch.
    if name != "Variants":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from trainables.tasks.variants.task import Variants

    return Variants
