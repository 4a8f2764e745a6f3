"""One package for each source format. Each has `load(path, selection) -> Graph` and `supported_ops()`.

A frontend translates literally. Its graph's inputs and outputs have the source's names, order, layout and dtypes
(floats of any width become float32), and each value that equals a source tensor has that tensor's name.
"""
