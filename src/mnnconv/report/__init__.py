"""A model's layers and figures as one HTML page that needs no other file and no network."""

from mnnconv.report.content import Measure, Page, Scale
from mnnconv.report.html import write

__all__ = ["Measure", "Page", "Scale", "write"]
