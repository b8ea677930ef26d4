"""Arrays as bytes, for the records that only banditstream reads. All numbers are little-endian."""

import numpy as np

from banditstream.arrays import Floats, Ints, Mask

_DENSE = bytes(8)


def pack_floats(array: Floats) -> bytes:
    """Eight zero bytes and the doubles or, if most are 0: their count, a bit for each, and the others."""
    flat = array.astype("<f8", copy=False).ravel()
    kept = flat != 0
    if 2 * np.count_nonzero(kept) >= flat.size:
        return b"".join([_DENSE, flat.data])
    return b"".join([flat.size.to_bytes(8, "little"), np.packbits(kept).data, flat[kept].data])


def unpack_floats(packed: bytes) -> Floats:
    """A flat array that may be written to."""
    if not (size := int.from_bytes(packed[:8], "little")):
        return np.frombuffer(memoryview(packed)[8:], "<f8").copy()
    flags, flat = np.frombuffer(packed, np.uint8, -(-size // 8), 8), np.zeros(size)
    flat[np.unpackbits(flags, count=size).view(np.bool_)] = np.frombuffer(
        memoryview(packed)[8 + len(flags) :], "<f8"
    )
    return flat


def pack_ints(array: Ints | Mask, width: int = 8) -> bytes:
    return array.astype(f"<i{width}", copy=False).tobytes()


def unpack_ints(packed: bytes, width: int = 8) -> Ints:
    return np.frombuffer(packed, f"<i{width}").astype(np.int64)
