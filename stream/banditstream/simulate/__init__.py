"""Simulated readers: seeded sources of visits and clicks, and the logs and live traffic made from them."""

from banditstream.simulate.labelled import LabelledSource, LabelledTable, read_labelled
from banditstream.simulate.source import Source, Visits
from banditstream.simulate.world import Site, World

__all__ = ["LabelledSource", "LabelledTable", "Site", "Source", "Visits", "World", "read_labelled"]
