"""Prompts of a given length in the server's own tokens, no two of which begin alike."""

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
_REQUEST = "write a super long story "  # five words' worth, for engines that cannot be held to a length
_REQUEST_WORDS = len(_REQUEST) // _WIDTH
_SERIAL_WORDS = 4
_POOL_WORDS = 1 << 14
_TOKENS_PER_WORD = (0.25, 2 * _WIDTH)  # beyond these, the counts are not of our prompts

SIZING_WORDS = (_SERIAL_WORDS + _REQUEST_WORDS, _SERIAL_WORDS + _REQUEST_WORDS + len(_WORDS))


class Prompts:
    def __init__(self) -> None:
        self.counted = False  # the server has told how it counts
        self.template_tokens = 0.0  # what its chat template adds to every prompt
        self._tokens_per_word = 1.0
        self._random = Random()  # unseeded, so that a second run does not find the first in the cache
        self._words = self._random.sample(_WORDS, len(_WORDS))
        self._serials = count(self._random.getrandbits(32))
        # Whole shuffles, so that any long stretch has the vocabulary's mean cost.
        shuffles = (self._random.sample(_WORDS, len(_WORDS)) for _ in range(_POOL_WORDS // len(_WORDS)))
        self._pool = "".join(f"{word} " for shuffle in shuffles for word in shuffle)

    @property
    def shortest(self) -> int:
        """Asking for fewer tokens gives this many."""
        return round(self.template_tokens + self._tokens_per_word)

    def make(self, tokens: int) -> str:
        return self.of_words(max(1, round((tokens - self.template_tokens) / self._tokens_per_word)))

    def of_words(self, words: int) -> str:
        serial, base = next(self._serials), len(_WORDS)
        # The digit that changes fastest comes first.
        head = "".join(f"{self._words[serial // base**place % base]} " for place in range(_SERIAL_WORDS))
        tail = _REQUEST if words >= _SERIAL_WORDS + _REQUEST_WORDS else ""
        size = words * _WIDTH - len(tail)
        start = self._random.randrange(0, _POOL_WORDS, base) * _WIDTH
        filler = self._pool[start : start + size]
        if len(filler) < size:
            filler += self._pool * (size // len(self._pool) + 1)
        return ((head + filler)[:size] + tail).rstrip()

    def calibrate(self, short: int | None, long: int | None) -> None:
        """Take the server's counts of two prompts of `SIZING_WORDS` words."""
        if not (short and long):
            return
        least, most = _TOKENS_PER_WORD
        if least <= (rate := (long - short) / (SIZING_WORDS[1] - SIZING_WORDS[0])) <= most:
            self._tokens_per_word = rate
            self.template_tokens = short - SIZING_WORDS[0] * self._tokens_per_word
            self.counted = True
