"""The record of the outcomes topic which says that an earlier outcome's rewards have changed."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta

from banditstream.formats.decisions import VERSION

MARK = b'"corrects"'
is_correction = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"corrects"').match


class Correction[Outcome](msgspec.Struct, gc=False):
    """It has no field of an outcome but `v`, so that no reader takes it for one."""

    corrects: Outcome  # the record as it was written
    revision: Annotated[int, Meta(ge=1)]
    rewards_before: tuple[float, ...]
    rewards_after: tuple[float, ...]
    v: int = VERSION
