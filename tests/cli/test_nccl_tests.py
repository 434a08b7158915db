"""A command line of nccl-tests runs, or says what to use instead."""

import json

import pytest

QUICK = "--engine reference --placement out"
# Every option of nccl-tests' src/common.cu that can have no effect, with an unusual value.
ACCEPTED = {
    "-N": "--run_cycles 0",
    "-p": "--parallel_init 1",
    "-c": "--check 0",
    "-z": "--blocking 1",
    "-y": "--stream_null 1",
    "-T": "--timeout 600",
    "-G": "--cudagraph 10",
    "-C": "--report_cputime 1",
    "-S": "--report_timestamps 1",
    "-R": "--local_register 2",
    "-x": "--cta_policy 1",
    "-V": "--device_cta_count 32",
    "-M": "--memory 1",
    "-I": "--per_iter_timing 1",
    "-K": "--per_iter_skip 2",
    "-U": "--tuning 1",
}


def rows(done):
    assert done.status == 0, done.err
    return [line.split() for line in done.out.splitlines() if not line.startswith("#")]


def test_options_that_change_nothing_are_accepted_and_say_so(mtia):
    line = "bench all_reduce_perf -b 32M -e 64M -f 2 -g 8 --system h100"
    short = [f"{flag} {long.split()[1]}" for flag, long in ACCEPTED.items()]
    plain = mtia(f"{line} -t 1 -c 1 -m 1 -a 1 -u 0 -D 0")
    assert len(rows(plain)) == 2 and "Note" not in plain.out
    for options in (short, ACCEPTED.values()):
        done = mtia(f"{line} {' '.join(options)}")
        assert rows(done) == rows(plain)
        assert all(option in done.out for option in short)


@pytest.mark.parametrize(
    ("arguments", "instead"),
    [
        ("all_reduce -m 4", "use -m 1"),
        ("all_reduce --average 2", "use -a 3"),
        ("all_reduce -u 1", "use -u 0"),
        ("all_reduce -R 2 -D 1", "use --algorithm"),
        ("all_reduce -H 1", "use --algorithm"),
        ("all_reduce -J out.json", "use --json"),
        ("all_reduce -o avg", "use -o sum"),
        ("all_reduce -d double", "fp32"),
        ("all_reduce -g 8 --ranks 4", "use --ranks alone"),
        ("all_reduce -g 4096 -t 2", "-g and -t must give 1 to 4096"),
        ("all_reduce -n 99999999999", "timed launches must be a whole number from 1 to 100,000"),
        ("all_reduce -N 99999999999", "-N takes a whole number"),
        ("all_reduce -e 999999T -f 2", "-e is at most"),
        ("all_reduce -i 1X", "-i: "),
        ("broadcast -r -2", "-r takes"),
        ("reduce -r -1 -g 4096 -o all", "the limit is 10,000"),
        ("hypercube_perf", "use all_gather"),
        ("mpirun -np 8 --bind-to none all_reduce_perf -g 1", "as --ranks"),
        ("NCCL_DEBUG=INFO ./all_reduce_perf -b 8", "leave out the environment variables"),
    ],
)
def test_what_cannot_be_honoured_says_what_to_use(mtia, arguments, instead):
    done = mtia(f"bench {arguments} {QUICK}")
    assert (done.status, done.out) == (2, "")
    assert instead in done.err


@pytest.mark.parametrize(
    ("arguments", "title"),
    [
        ("./build/all_reduce_perf -g 8", "all_reduce on 8"),
        ("alltoall_perf -t 2 --ngpus=3", "all_to_all on 6"),
        ("alltoallv_perf -g2", "all_to_all_v on 2"),
        ("sendrecv_perf_mpi -g 1 --ranks 5", "send_recv on 5"),
        ("all_gather -r 0 -o avg", "all_gather on 4"),
        ("all_gather -r -1 -o all", "all_gather on 4"),
    ],
)
def test_names_and_ranks_are_those_of_nccl_tests(mtia, arguments, title):
    done = mtia(f"bench {arguments} -b 1K {QUICK}")
    assert len(rows(done)) == 1 and done.out.startswith(f"# {title} x slice")


def test_all_types_reductions_and_roots_run_in_turn(mtia):
    found = rows(mtia(f"bench reduce -b 64 -g 2 -d all -o all -r -1 {QUICK}"))
    assert [tuple(row[2:5]) for row in found] == [
        (dtype, op, root)
        for dtype in ("float", "bfloat16", "half", "int32")
        for op in ("sum", "min", "max")
        for root in "01"
    ]
    assert {row[8] for row in found} == {"0"}
    runs = json.loads(mtia(f"bench broadcast -b 64 -g 3 -r -1 --json {QUICK}").out)["runs"]
    assert [run["root"] for run in runs] == [0, 1, 2]


def test_sizes_below_one_element_are_rows_of_size_0(mtia):
    found = rows(mtia(f"bench all_reduce -b 1 -e 8 -f 2 {QUICK}"))
    assert [row[:2] for row in found] == [["0", "0"], ["0", "0"], ["4", "1"], ["8", "2"]]


def test_a_decimal_size_stays_decimal_and_says_so(mtia):
    done = mtia("bench all_reduce -b 1MB --system h100")
    assert rows(done)[0][0] == "1000000"
    assert "nccl-tests reads it as binary, which is written 1M" in done.out


def test_the_columns_are_where_nccl_tests_has_them(mtia):
    placements, header, _, row = mtia(f"bench all_reduce -b 1K {QUICK}").out.splitlines()[2:6]
    assert (placements.index("out-of-place"), placements.index("in-place")) == (63, 98)
    assert header == (
        "#       size         count      type   redop    root"
        + 2 * "     time   algbw   busbw  #wrong"
    )
    assert row.startswith("        1024           256     float     sum      -1      N/A")
    assert len(row) == len(header)


def test_each_warning_is_given_once_in_text_and_in_json(mtia):
    line = "bench all_reduce -b 1M -e 64M -f 8 -g 8 --system h100"
    report = json.loads(mtia(f"{line} -n 5 --json").out)
    (warning,) = report["warnings"]
    assert [len(run["warnings"]) for run in report["runs"]] == [1, 1, 1, 1, 0, 0]
    assert mtia(line).out.count(f"# Warning: {warning}") == 1
