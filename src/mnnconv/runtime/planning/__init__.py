"""The planning that no processor is named in: strided views, fusion patterns and Winograd's transforms."""
