import itertools

import pytest

from hccl_compiler.errors import HcclError
from hccl_compiler.text import read_text

WORDS = ["", "é", "größe", "µs", "€5", "“x” – y", "°", "½", "™", "数据", "Привет", "😀", "\x1b[2J"]  # noqa: RUF001
FORMS = ["5{}", "0 1{}\n2 3\n", 'name="{}"', "# {}\n0 1200\n3 45\n", "a;b\n" * 2000 + "{}"]


@pytest.mark.parametrize(
    ("encoding", "mark"),
    [
        *itertools.product(["utf-8", "utf-16-le", "utf-16-be"], ["", "\ufeff"]),
        *itertools.product(["utf-32-le", "utf-32-be"], ["\ufeff"]),
        ("cp1252", ""),
    ],
)
def test_short_and_long_files_give_the_text_that_was_saved(tmp_path, encoding, mark):
    for word, form in itertools.product(WORDS, FORMS):
        text = form.format(word).encode(encoding, "ignore").decode(encoding)
        (tmp_path / "f").write_bytes((mark + text).encode(encoding))
        assert read_text(tmp_path / "f", max_bytes=1 << 20) == text


def test_an_empty_file_is_empty_text(tmp_path):
    (tmp_path / "f").touch()
    assert read_text(tmp_path / "f", max_bytes=1) == ""


@pytest.mark.parametrize("raw", [b"\x93NUMPY\x01\0v\0", b"a\x81\x8d\xff", b"\xff\xfea\0b"])
def test_bytes_that_are_no_text_are_refused(tmp_path, raw):
    (tmp_path / "f").write_bytes(raw)
    with pytest.raises(HcclError, match="not a text file"):
        read_text(tmp_path / "f", max_bytes=100)
