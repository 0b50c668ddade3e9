"""Prompts of a given length in the server's own tokens, which share a prefix only if asked to."""

from collections.abc import Sequence
from itertools import count
from random import Random

# Each is one token to the usual tokenizers, and all are as long, for servers that count characters.
_WORDS = """
time year work life home hand part case week room area fact book word side kind head game line city name
team idea body back face door road food town land fire tree bird fish ship king song wall rock star moon
wind rain snow lake hill farm park bank shop ball boat card camp club cost date deal desk film foot form
gold hair hall hour list love mind note page pain pair path plan play race rate rest ring risk role rule
seat sign site size skin step task test tool trip type unit view wave wood blue dark deep easy fast fine
free full good hard high huge late near nice open poor real rich safe slow soft warm wide wild cold milk
salt sand
""".split()  # noqa: SIM905
_WIDTH = 5  # of a word and its space
# For engines with no minimum reply length. It is as long as five words.
_ASK_FOR_LONG_REPLY = "write a super long story "
_ASKING_WORDS = len(_ASK_FOR_LONG_REPLY) // _WIDTH
_SERIAL_WORDS = 4
_POOL_WORDS = 1 << 14
_TOKENS_PER_WORD = (0.25, 2 * _WIDTH)  # beyond these, the counts are not of our prompts

SIZING_WORDS = (_SERIAL_WORDS + _ASKING_WORDS, _SERIAL_WORDS + _ASKING_WORDS + len(_WORDS))


class Prompts:
    def __init__(self) -> None:
        self.is_calibrated = False  # the server has told how it counts
        self.template_tokens = 0.0  # what its chat template adds to every prompt
        self._tokens_per_word = 1.0
        random = Random()  # unseeded, so that a second run does not find the first in the cache
        self._words = random.sample(_WORDS, len(_WORDS))
        self._first_serial = random.getrandbits(32)
        self._serials = count(self._first_serial)
        # Whole shuffles, so that any long stretch has the vocabulary's mean cost.
        shuffles = (random.sample(_WORDS, len(_WORDS)) for _ in range(_POOL_WORDS // len(_WORDS)))
        self._pool = "".join(f"{word} " for shuffle in shuffles for word in shuffle)

    @property
    def shortest(self) -> int:
        """Asking for fewer tokens gives this many."""
        return round(self.template_tokens + self._tokens_per_word)

    def make(self, tokens: int, blocks: Sequence[int] = (), block_tokens: float = 0) -> str:
        """It begins with the text of these `blocks`, which is the same each time for the same id."""
        words = max(1, round((tokens - self.template_tokens) / self._tokens_per_word))
        block_words = max(1, round(block_tokens / self._tokens_per_word))
        # Serial numbers count up for new prompts, and down for blocks.
        shared = "".join(self._text(self._first_serial - 1 - block, block_words) for block in blocks)
        return self.of_words(words, shared)

    def of_words(self, words: int, beginning: str = "") -> str:
        tail = _ASK_FOR_LONG_REPLY if words >= _SERIAL_WORDS + _ASKING_WORDS else ""
        text = beginning + self._text(next(self._serials), max(0, words - len(beginning) // _WIDTH))
        return (text[: words * _WIDTH - len(tail)] + tail).rstrip()

    def _text(self, serial: int, words: int) -> str:
        base = len(_WORDS)
        size = words * _WIDTH
        # The digit that changes fastest comes first, so that prompts differ at once and miss the cache.
        head = "".join(f"{self._words[serial // base**place % base]} " for place in range(_SERIAL_WORDS))
        start = serial * base % _POOL_WORDS * _WIDTH
        filler = self._pool[start : start + size]
        if len(filler) < size:
            filler += self._pool * (size // len(self._pool) + 1)
        return (head + filler)[:size]

    def calibrate(self, short: int | None, long: int | None) -> None:
        """Take the server's counts of two prompts of `SIZING_WORDS` words."""
        if not (short and long):
            return
        lowest, highest = _TOKENS_PER_WORD
        if lowest <= (rate := (long - short) / (SIZING_WORDS[1] - SIZING_WORDS[0])) <= highest:
            self._tokens_per_word = rate
            self.template_tokens = short - SIZING_WORDS[0] * self._tokens_per_word
            self.is_calibrated = True
