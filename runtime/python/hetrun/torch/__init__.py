"""Layer offload and checkpoints for PyTorch scripts.

PyTorch is an optional dependency, which is imported when this package is first used.
Nothing here opens a `hetrun.Runtime` or starts MPI.
"""

from ._checkpoint import Checkpoint, load_checkpoint
from ._offload import Offload, offload
from ._pretrained import from_pretrained

__all__ = ["Checkpoint", "load_checkpoint", "Offload", "offload", "from_pretrained"]
