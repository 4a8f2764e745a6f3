"""One package for each source format. `formats` has a record for each.

A package has `load(path, selection) -> Graph`, `files_read(path, selection)`, `supported_ops()` and an `oracle` module.

A frontend translates literally. Its graph's inputs and outputs have the source's names, order, layout and dtypes
(floats of any width become float32), and each value that equals a source tensor has that tensor's name.
"""
