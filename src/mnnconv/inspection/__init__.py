"""Facts about an `.mnn` file: its size, the work of each op, and how it would fare on stock MNN's backends."""

from mnnconv.inspection.files import header, require_mnn

__all__ = ["header", "require_mnn"]
