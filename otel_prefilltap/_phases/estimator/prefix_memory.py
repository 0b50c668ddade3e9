"""Guess how much of a prompt the server has cached, from checksums of the prompts sent before it."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from zlib import crc32

_SLOT_MASK = (1 << 16) - 1
_MOST_HASHED_PER_BLOCK = 512  # with blocks that widen, this bounds the work on a huge prompt


def _block_width(start: int) -> int:
    return max(256, start // 12)


def _blocks() -> list[tuple[int, int]]:
    """Where each checksum starts and ends: every byte at first, then a sample of ever wider blocks."""
    blocks, end = [], 0
    while end < 1 << 31:
        width = _block_width(end)
        end += width
        blocks.append((end - min(width, _MOST_HASHED_PER_BLOCK), end))
    return blocks


_BLOCKS = _blocks()


class PrefixMemory:
    """A fixed table in which new checksums overwrite old. It needs no lock: a race spoils one guess."""

    def __init__(self) -> None:
        self._checksums = array("I", [0]) * (_SLOT_MASK + 1)
        # Beside a block's checksum: where the last prompt to stop just after that block stopped.
        self._stops = array("I", [0]) * (_SLOT_MASK + 1)

    def remember(self, seed: int, prompt: Sequence[memoryview]) -> int:
        """Note a prompt, and return how many of its leading bytes were seen before under this seed."""
        checksums, stops = self._checksums, self._stops
        checksum = seed & 0xFFFFFFFF
        reused = offset = 0
        for part in prompt:
            # Without its closing bracket, one turn of a conversation is a prefix of the next.
            stop = len(part) - 1
            matched, matched_checksum = 0, checksum
            hashed = 0
            for start, end in _BLOCKS:
                if end > stop:
                    break
                hashed = end
                checksum = crc32(part[start:end], checksum)
                if checksums[checksum & _SLOT_MASK] == checksum:
                    matched, matched_checksum = end, checksum
                else:
                    checksums[checksum & _SLOT_MASK] = checksum

            matched_block_end = matched
            earlier_stop = stops[matched_checksum & _SLOT_MASK]
            if matched < earlier_stop <= stop:
                tail = _tail_checksum(part, matched, earlier_stop, matched_checksum)
                if checksums[tail & _SLOT_MASK] == tail:
                    matched = earlier_stop
            if 0 < matched == matched_block_end:
                matched = self._find_fork(part, matched, matched_checksum)
            if matched:
                reused = offset + matched

            if stop > hashed:
                stops[checksum & _SLOT_MASK] = stop & 0xFFFFFFFF
                checksum = _tail_checksum(part, hashed, stop, checksum)
                checksums[checksum & _SLOT_MASK] = checksum
            offset += len(part)
        return reused

    def _find_fork(self, part: memoryview, start: int, checksum: int) -> int:
        """Look closer at the block in which prompts part ways, as after a shared system prompt."""
        checksums, matched = self._checksums, start
        width = max(64, _block_width(start) // 12)
        for end in range(start + width, min(start + _block_width(start), len(part)), width):
            checksum = _tail_checksum(part, end - width, end, checksum)
            if checksums[checksum & _SLOT_MASK] == checksum:
                matched = end
            checksums[checksum & _SLOT_MASK] = checksum
        return matched


def _tail_checksum(part: memoryview, start: int, end: int, checksum: int) -> int:
    return crc32(part[max(start, end - _MOST_HASHED_PER_BLOCK) : end], checksum)
