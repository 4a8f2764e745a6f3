"""Dense layers that multiply 4- and 8-bit weights as integers, with their inputs rounded to int8 block by block.

`with_block_layers` lays the weights out once, as a model is loaded, and `step` plans each layer.
"""

from mnnconv.runtime.cpu.blocks.loading import with_block_layers
from mnnconv.runtime.cpu.blocks.steps import step

__all__ = ["step", "with_block_layers"]
