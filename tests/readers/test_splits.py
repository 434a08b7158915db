import pytest

from hccl_compiler._matrix import read_splits
from hccl_compiler.errors import HcclError
from hccl_compiler.splits import load_splits
from hccl_compiler.text import read_text
from tests.readers.saved import saved_in_every_way

MATRIX = ((0, 1200), (3, 45))


@saved_in_every_way
def test_the_encoding_and_line_ends_do_not_matter(tmp_path, save):
    (tmp_path / "s").write_bytes(save("# größe\n0 1200\n3 45\n"))
    assert load_splits(tmp_path / "s") == MATRIX


@pytest.mark.parametrize(
    "text",
    [
        "0,1200\n3, 45",
        "0,,1200\n3,,45",
        "sep=;\n0;1200;\n;;\n3;45;",
        "  0\t1200 # to rank 1\n// next\n3\t45",
        '"0","1200"\n"3","45"',
        "0.000000e+00 1.200000e+03\n3.0 45.0",
        "[[0, 1200],\n [3, 45]]",
        "Splits\nfrom,rank0,rank1\nrank0,0,1200\nrank1,3,45",
        ",0,1\n0,0,1200\n1,3,45",
        "Splits for 2 ranks\n0,1200\n3,45",
        "Step,3\nExported,2024-01-02\n\n0,1200\n3,45\nEnd of report",
        "2\n0 1200\n3 45",
        "\t0\t1\n0\t0\t1200\n1\t3\t45",
        "0,1\n0,1200\n3,45",
        "dst  0     1\nsrc\n0    0  1200\n1    3    45\n\n[2 rows x 2 columns]",
        "        rank 0  rank 1\nrank 0       0    1200\nrank 1       3      45",
        "|    |  0 |    1 |\n|---:|---:|-----:|\n|  0 |  0 | 1200 |\n|  1 |  3 |   45 |",
        ",a,b,Total\na,0,1200,1200\nb,3,45,48\nTotal,3,1245,1248",
        ",0,1,All\n0,0,1200,1200\n1,3,45,48\nAll,3,1245,1248",
        '0,"1,200"\n3,45',
        '"All ranks, total\n0,1200\n3,45',
        "0;1 200\n3;45",
        "0,0;1.200,0\n3,0;45,0",
        "0.000 1200.000\n3.000 45.000",
        "[[0, 1200], [3, 45]]",
        "tensor([[0,\n 1200],\n [3, 45]], dtype=torch.int32)",
    ],
)
def test_common_layouts_read_the_same(tmp_path, text):
    (tmp_path / "s").write_text(text)
    assert read_splits(tmp_path / "s") == (MATRIX, ())


@pytest.mark.parametrize(
    ("text", "counts", "warning"),
    [
        ("0,0,1200\n1,3,45", MATRIX, "taken for rank numbers"),
        ("0,1200\n3,45\n3,1245", MATRIX, "last row is the sum"),
        ("0,1200,1200\n3,45,48", MATRIX, "last column is the sum"),
        ("r10,0,1200\nr2,3,45", MATRIX, "not in the order of their labels"),
        ("1 2 3\n4 5 9\n5 7 12", ((1, 2, 3), (4, 5, 9), (5, 7, 12)), "look like totals"),
        ("0 0 1\n0 5 6\n1 7 8", ((0, 0, 1), (0, 5, 6), (1, 7, 8)), "look like labels"),
    ],
)
def test_a_guess_comes_with_a_warning(tmp_path, text, counts, warning):
    (tmp_path / "s").write_text(text)
    found = read_splits(tmp_path / "s")
    assert found.counts == counts
    assert [warning in each for each in found.warnings] == [True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",0,1\n0,1,2\n1,3,4\n2,5,6", "has 2 counts, but the matrix has 3 rows"),
        (",b,a\na,1,2\nb,3,4", "in different orders"),
        ("0 1\n3 4 5\n6 7 8", "line 1 has 2 counts"),
        ("1 2\n3 4\n5", "line 3 has 1 counts"),
        (",15,20\n30,0,12\n7,25,0", "line 1: a count is missing"),
        ("a,#DIV/0!,2,3\nb,3,4,5\nc,6,7,8", "line 1: '#DIV/0!' is not a count"),
        ("- 5\n7 -", "line 2: '-' is not a count"),
        ("1,2\n3,NaN", "line 2: a count is missing"),
        ("[[1 2 ... 4]\n [5 6 ... 8]]", "'...' is not a count"),
        ("#REF!,2\n3,4", "line 1: '#REF!' is not a count"),
        ("# nothing", "no counts"),
        ("1 2\n\n3", "line 3 has 1 counts"),
        ("1 2\n3 -4", "line 2: '-4' is not a count"),
        ("1 2\n3 4.5", "line 2: '4.5' is not a count"),
        ("1 2\nx 4", "line 2: 'x' is not a count"),
        ("1 2\n3 1e99", "line 2: '1e99' is not a count"),
        ("1;1.000\n3;4", "line 1: '1.000' is ambiguous"),
        ("1\t1,200\n3\t4", "line 1: '1,200' is ambiguous"),
        ("1,2,3\n4,,6\n7,8,9", "line 2: a count is missing"),
        ("0 " * 5000, "more than 4096 ranks"),
        ("\x93NUMPY\x01\0v\0", "not a text file"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_matrix_is_refused_by_line(tmp_path, text, message):
    (tmp_path / "s").write_text(text)
    with pytest.raises(HcclError, match=message):
        load_splits(tmp_path / "s")


@pytest.mark.parametrize("text", ["1", ",0\n0,1", ",a\na,1"])
def test_one_rank_is_a_matrix_too(tmp_path, text):
    (tmp_path / "s").write_text(text)
    assert load_splits(tmp_path / "s") == ((1,),)


def test_a_missing_or_oversized_file_is_refused(tmp_path):
    with pytest.raises(HcclError, match="cannot read"):
        read_text(tmp_path / "s", max_bytes=4)
    (tmp_path / "s").write_text("12345")
    with pytest.raises(HcclError, match="limit of 4 bytes"):
        read_text(tmp_path / "s", max_bytes=4)
