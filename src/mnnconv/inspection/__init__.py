"""Facts about an `.mnn` file: its size, the work of each op, and how it would fare on stock MNN's backends."""

from mnnconv.inspection.files import header, require_mnn, stored_size
from mnnconv.inspection.listing import op_name

__all__ = ["header", "op_name", "require_mnn", "stored_size"]
