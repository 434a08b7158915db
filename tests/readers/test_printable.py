from hccl_compiler._printable import printable


def test_control_characters_become_visible():
    assert printable("a\r\x1b[2J\n\x9b\u202e\udcff") == r"a\r\x1b[2J\n\x9b\u202e\udcff"


def test_ordinary_text_is_unchanged():
    text = "größe [bold] 数据 $x$ C:\\runs"
    assert printable(text) == text


def test_a_message_may_keep_its_lines():
    assert printable("one\r\ntwo", keep_newlines=True) == "one\\r\ntwo"
