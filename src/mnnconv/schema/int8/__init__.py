"""Int8 activations. A file is a float graph in which some tensors are annotated with a scale and a zero point.

Stock decides from those which ops run in int8, and propagates them to neighbouring tensors. To write, `islands` picks
the ops that stock computes rightly in int8, and `annotate` fences them in. To read, `Annotations` does as stock.
"""

from mnnconv.schema.int8.annotations import annotate
from mnnconv.schema.int8.op_selection import islands
from mnnconv.schema.int8.propagation import Annotations

__all__ = ["Annotations", "annotate", "islands"]
