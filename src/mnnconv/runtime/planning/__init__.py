"""Planning that every backend shares: fusion patterns, strided views, the op registry, and the compile loop."""
