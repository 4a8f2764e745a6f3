"""How far one result is from another: the one measure that `verify` and `quantize` share."""
