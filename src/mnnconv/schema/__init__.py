"""MNN's file format. Whatever stock MNN computes wrongly is steered around here, and nowhere else.

`write` and `read` go between IR graphs and files; `save` and `load` between the format's own tables and files.
"""

from mnnconv.schema.codec import decode, encode
from mnnconv.schema.model import Model, Source, Written, graph_of, load, read, read_graph, save, write

__all__ = ["Model", "Source", "Written", "decode", "encode", "graph_of", "load", "read", "read_graph", "save", "write"]
