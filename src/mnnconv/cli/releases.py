"""The releases of MNN that can run a file, as text and as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mnnconv.schema.compatibility import Requirement


def text(needed: Sequence[Requirement]) -> str:
    from mnnconv.schema.compatibility import oldest_release

    reasons = f", for {'; '.join(map(str, needed))}" if needed else ""
    return f"{oldest_release(needed)} or later{reasons}"


def document(needed: Sequence[Requirement] | None) -> dict[str, Any]:
    """`needed` is None where no file was written."""
    from mnnconv.schema.compatibility import oldest_release

    if needed is None:
        return {"oldest_release": None, "release_reasons": None}
    reasons = [{"release": str(each.release), "feature": each.feature, "ops": each.ops} for each in needed]
    return {"oldest_release": str(oldest_release(needed)), "release_reasons": reasons}
