"""Every table of MNN 3.6.1. Fields keep their original spelling, because the JSON form uses it."""

# ruff: noqa: F403
from mnnconv.schema.tables.base import Table as Table
from mnnconv.schema.tables.base import Unlisted as Unlisted
from mnnconv.schema.tables.graph import *
from mnnconv.schema.tables.layers import *
from mnnconv.schema.tables.tensors import *
from mnnconv.schema.tables.vision import *
