"""Keeps a run's latest blobs in use, so that one which the code passes on is known without hashing it."""

from forerun.storage.codec.outlines import Blob, blobs_of


class RecentBlobs:
    """The blobs of the last value, and earlier ones up to twice the size of the largest value among them."""

    __slots__ = ("_blobs", "size")

    def __init__(self) -> None:
        self._blobs: dict[str, tuple[Blob, int]] = {}  # Each has its value's size, and the oldest is first.
        self.size = 0

    def add(self, data: bytes) -> None:
        new, kept = blobs_of(data), self._blobs
        value_size = sum(blob.size for blob in new.values())
        for key, blob in new.items():
            self.size += 0 if kept.pop(key, None) else blob.size
            kept[key] = blob, value_size
        room = 2 * max(size for _, size in kept.values())
        while self.size > room:
            self.size -= kept.pop(next(iter(kept)))[0].size
