import random

import pytest

from ipukeras.compiler_core import decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_text_is_read_as_written_however_odd(encoding):
    rng = random.Random(0)
    alphabets = ["é\nè", "A+-\n", "½§¤", "abc ,\n", "😀❤", "!?$#@", "Ã©", "猫狗\n", "ÿ…"]
    for _ in range(200):
        text = "".join(rng.choices("".join(rng.sample(alphabets, 2)), k=rng.choice([2, 9, 900])))
        assert decode_text(f"{text}\n".encode(encoding)) == f"{text}\n"


def test_a_file_of_two_encodings_is_not_guessed_at():
    assert decode_text("Où est ma carte, Gebühr zu hoch\n".encode() * 5 + b"caf\xe9\n") is None
