import pytest

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.errors import HcclError
from rtl.spec.wqe import DType, ReduceOp
from sim.baseline.system import H100
from sim.workloads import Step, load_workload, replay
from tests.readers.saved import saved_in_every_way

TABLE = "name,collective,size,dtype,repeat\ndérivées,all_reduce,1.5MB,bf16,2\nw,all_gather,4096,,\n"
STEPS = (
    Step(
        name="dérivées",
        collective=Collective(
            kind=Kind.ALL_REDUCE, group=range(4), count=750_000, dtype=DType.BF16
        ),
        repeat=2,
    ),
    Step(name="w", collective=Collective(kind=Kind.ALL_GATHER, group=range(4), count=256)),
)
TOTALS = ",".join(f"{a}_{b}_kB" for a in ("input", "output") for b in ("min", "mean", "max"))


@saved_in_every_way
def test_a_table_is_read_however_it_was_saved(load, save):
    assert load(save(TABLE)).steps == STEPS


@pytest.mark.parametrize(
    "text",
    [
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , "),
        TABLE.replace("bf16,2", "bf16,2 # big, slow") + "#x,barrier,,,\n## 1,barrier,,,\n#2 next",
        "sep=,\nMy model,,,\n,,,\n# a comment\n" + TABLE + ",,,\n",
        "Name Collective  Size  DType Repeat\n"
        'dérivées AllReduce "1.5 MB" bfloat16 2 # twice\n'
        "w\tall-gather 4K - 1",
        'Remarks,name,collective,size,dtype,repeat\n"a # b,\nc",dérivées,all_reduce,1.5MB,bf16,2\n'
        "layer #3,w,all_gather,4K\nthe end",
        "| name | collective | size | dtype | repeat |\n|---|---|---|---|---|\n"
        "| dérivées | all reduce | 1.5MB | bf16 | 2 |\n| w | all_gather | 4KiB | | |",
        ",size,collective,name,repeat,dtype\n0,1.5E+06,all_reduce,dérivées,2.0,bf16\n"
        "1,4096.0,all_gather,w,,",
        'Sizes of each collective in step 3, on a 19" rack\n' + TABLE,
        TABLE.replace("1.5MB", '"1,500,000"').replace("4096", '"4,096"'),
        TABLE.replace(",", ";").replace("1.5MB", "1,5 MB").replace("4096", "4 096"),
        "       name  collective   size dtype  repeat\n"
        "0  dérivées  all reduce  1.5MB  bf16     2.0\n"
        "1         w  all_gather   4096   NaN     NaN",
        "name      collective  repeat  dtype  size\n"
        "dérivées  all_reduce  2       bf16   1.5MB\n"
        "w         all_gather                 4096",
        "|    | name | collective | size | dtype | repeat |\n|---:|:--|:--|:--|:--|--:|\n"
        "|0 | dérivées | all_reduce | 1.5MB | bf16 | 2 |\n| 1 | w | all_gather | 4K | nan | nan |",
        "# name collective size dtype repeat\ndérivées all_reduce 1.5MB bf16 2\nw all_gather 4K",
    ],
)
def test_a_table_is_read_however_it_was_typed(load, text):
    assert (load(text).steps, load(text).warnings) == (STEPS, ())


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (TABLE + "Total,,1504096,,3", "totals were left out, at line 4"),
        (TABLE.replace("repeat", "repeat,owner").replace(",2", ",2,me"), "'owner' is unknown"),
        ("first,barrier\n" + TABLE, "Line 1 names barrier"),
    ],
)
def test_what_is_dropped_comes_with_a_warning(load, text, warning):
    assert load(text).steps == STEPS
    assert [warning in each for each in load(text).warnings] == [True]


def test_a_strided_group_may_leave_out_the_last_ranks(load):
    workload = load("collective,size,group\nall_gather,8K,0-3\nreduce,1M,0-15:4", ranks=16)
    assert (workload.ranks, workload.steps[1].collective.group) == (16, (0, 4, 8, 12))


def test_too_many_exchanges_are_refused_before_any_is_drawn(load, monkeypatch):
    monkeypatch.delattr(Collective, "of_size")
    with pytest.raises(HcclError, match=r"line 6: .*limit of 67,108,864 pairs"):
        load("collective,size,ranks\n" + "all_to_all_v,1G,4096\n" * 200)


def test_rows_that_are_alike_share_their_collective_unless_it_is_drawn(load):
    steps = load("collective,size\n" + "all_reduce,1M\nall_to_all_v,1M\n" * 2).steps
    assert steps[0].collective is steps[2].collective
    assert steps[1].collective != steps[3].collective


def test_every_column_reaches_the_collective(load, tmp_path):
    (tmp_path / "s.txt").write_text("1 2\n3 4\n")
    reduce, exchange = load(
        "collective size op root group splits algorithm\n"
        "reduce 64 max 2 0-8:4+3 - tree\n"
        "all_to_all_v - - - 6+7 s.txt -\n"
    ).steps
    assert reduce.algorithm == "tree"
    assert reduce.collective == Collective(
        kind=Kind.REDUCE, group=(0, 4, 8, 3), count=16, op=ReduceOp.MAX, root=2
    )
    assert (exchange.collective.group, exchange.collective.splits) == ((6, 7), ((1, 2), (3, 4)))


def test_steps_on_separate_groups_overlap(load):
    text = "collective,size,group\nall_reduce,1M,0-3\nall_reduce,9M,4-7\nall_reduce,1M,3-4\n"
    done = replay(load(text), H100)
    assert done.total_us == done.ops[1].time_us + done.ops[2].time_us


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ("all_reduce,4M\n", "no header"),
        ("collective,size\n", "lists no collective"),
        ("collective,sise\n", "line 1: unknown column 'sise' .did you mean size"),
        ("collective,size (MB)\n", "line 1: unknown column .*did you mean size"),
        ("collective,bytes\nreduce,8", "line 2: reduce needs a size .the column 'bytes'"),
        ('collective,size\nreduce,"1,000"', "line 2: .*could be 1000 or 1;"),
        ("collective,size,Size\n", "line 1: there are two columns"),
        ("collective,size\n\nall_reduse,1M\n", "line 3: .*did you mean all_reduce"),
        ("collective,size\n,1M\n", "line 2: the collective is missing"),
        ('collective,size\n"all_reduce,8\n', "line 2: a quotation mark is not closed"),
        ("collective,size\nall_reduce\n", "line 2: all_reduce needs a size"),
        ("collective,size\nall_reduce,-4\n", "line 2: '-4' is not a size"),
        ("collective,size\nall_reduce,#REF!\n", "line 2: '#REF!' is not a size"),
        ("collective,size\nall_reduce,1,024\n", "line 2: '024' is under no column"),
        ("collective;size\nall_reduce;1.024\n", "line 2: size '1.024' is ambiguous"),
        ("name,collective,size\n#1,reduce,8\nb,reduce,8", "line 2: .*cells or a comment"),
        ("collective,name,repeat\nbarrier,layer # 2,12", "line 2: '# 2,12' could be cells"),
        ("collective,size\nall_gather,8\n", "line 2: 8 bytes round down to nothing"),
        ("collective,size\nbarrier,8\n", "line 2: a barrier has no size"),
        ("collective,size,dtype\nall_reduce,8,uint8\n", "line 2: .*cannot reduce uint8"),
        ("collective,size,op\nall_gather,1K,max\n", "line 2: op has no meaning"),
        ("collective,size,root\nreduce,8,4\n", "line 2: root must be a number from 0 to 3"),
        ("collective,size,repeat\nreduce,8,1.5\n", "line 2: repeat must be a whole number"),
        ("collective,size,ranks\nreduce,8,0\n", "line 2: ranks must be"),
        ("collective,size,group\nreduce,8,7-0\n", "line 2: '7-0' is not a group"),
        ("collective,size,group\nreduce,8,8\n", "line 2: group '8' is one rank"),
        ("collective,size,group\nreduce,8,0-3+2\n", "line 2: rank 2 is in the group 2 times"),
        ("collective,size,algorithm\nreduce,8,rong\n", "line 2: unknown algorithm"),
        ("collective,splits\nall_to_all_v,none.txt\n", "line 2: cannot read"),
        (f"collective,{TOTALS}\nall_to_all_v,1,2,3,1,2,3\n", "line 2: totals need the number"),
        (f"collective,ranks,{TOTALS}\nall_to_all_v,4,1,2,3,1,2\n", "line 2: output_max_kB"),
        (f"collective,ranks,{TOTALS}\nall_to_all_v,4,3,2,1,1,2,3\n", "line 2: .*out of order"),
        (f"collective,ranks,{TOTALS}\nall_to_all_v,4,1,2,3,1,3,5\n", "line 2: the mean input"),
        (f"collective,ranks,{TOTALS}\nall_to_all_v,4,0,2,9,2,2,2\n", "line 2: no 4 ranks"),
    ],
)
def test_a_bad_table_is_refused_by_its_line(load, text, cause):
    with pytest.raises(HcclError, match=f"w.csv.*{cause}"):
        load(text)


def test_ranks_that_the_table_overrules_are_refused(load):
    with pytest.raises(HcclError, match="is for 8 ranks, not 16"):
        load("collective,size,ranks\nall_reduce,1M,8\n", ranks=16)


def test_rows_that_take_fewer_ranks_than_the_groups_have_are_noted_or_refused(load):
    text = "collective,size,group\nall_reduce,1M,\nall_reduce,1M,8-15\n"
    assert load(text).notes == ("rows that name no ranks run on 4; for all, give --ranks 16",)
    assert (load(text, ranks=32).ranks, load(text, ranks=16).notes) == (32, ())
    with pytest.raises(HcclError, match="is for 16 ranks, not 8"):
        load(text, ranks=8)


def test_a_spreadsheet_is_not_taken_for_an_archive_of_traces(tmp_path):
    (tmp_path / "w.xlsx").write_bytes(b"PK\x03\x04")
    with pytest.raises(HcclError, match="save it as CSV"):
        load_workload(tmp_path / "w.xlsx")
