"""A jobs file, as people save one."""

import json

import pytest

from tpu_pools import SpecError
from tpu_pools.replay.jobs_file import read_jobs

CLEAN = "submit,duration,slices,priority\n0,5400,2,0\n60,90,1,5\n"
DATED = "submit,duration,slices,priority\n{} 22:15,5400,2,0\n{} 22:16,90,1,5\n"
SACCT = """JobID|Submit|Elapsed|NNodes|State
7|2026-12-01T08:00:00|01:30:00|2|COMPLETED
7.batch|2026-12-01T08:00:05|01:30:00|1|COMPLETED
7.extern|2026-12-01T08:00:05|01:30:00|2|COMPLETED
8_1|2026-12-01T08:01:00|00:01:30|1|FAILED
8_1.0|2026-12-01T08:01:09|00:01:20|1|FAILED
"""


@pytest.fixture
def read(tmp_path):
    def read(content, *columns):
        path = tmp_path / "jobs.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        jobs = sorted(read_jobs(path, columns), key=lambda job: job.submit)
        return [(it.submit - jobs[0].submit, it.duration, it.slices, it.priority) for it in jobs]

    return read


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", ",\n,,,,\n")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        *(f"Été €\n{CLEAN}".replace("5400", "5\xa0400").encode(it) for it in ("cp1252", "utf-8")),
        *(DATED.format(day, day) for day in ("12/13/2026", "13/12/26", "1/1/2026", "Dec 1 2026")),
        DATED.format("12/13/2026", "12/13/2026").replace("22:15", "10:15 PM"),
        DATED.format("2026-12-01", "2026-12-01").replace("22:16", "23:16 UTC+1"),
        *(CLEAN.replace("5400", it) for it in ("5.4E+03", "5\xa0400", "1H 30M", "0-01:30:00")),
        *(CLEAN.replace("5400", f'"{it}"') for it in ("5,400.0", "5.400,00", "5400.000")),
        CLEAN.replace("5400", "0 days 01:30:00").replace(",2,", ",2e0,"),
        CLEAN.replace("\n0,", "\n46357s,").replace("60,", "12h53m37s,"),
        *(
            CLEAN.replace("\n0,", "\n2026-12-01 08:00,").replace("60,", f"{day} 8:01,")
            for day in ("2026/12/1", "01.12.2026", "1 Dec 2026")
        ),
        CLEAN.upper().rstrip(),
        *(
            f"{key},{CLEAN}".replace("\n0", f"\n{one},0").replace("\n60", f"\n{two},60")
            for key, one, two in (("jobid", "1.pbs", "2.pbs"), ("jobname", "train", "batch"))
        ),
        DATED.format("2026-12-01", "2026-12-01").replace("22:16", "23:16 UTC +01:00"),
        f"Jobs, December\n\n{CLEAN}",
        "sep=;\n" + CLEAN.replace(",", ";").replace("5400", "5400,0"),
        '"Slices","name","Submit","Duration",priority\n1,"b, é",60,1m30s,5\n2.0,a,0,90m,\n',
        "submit,duration,slices,priority\n2026-12-01 08:00,1:30:00,2,0\n"
        "2026-12-01T09:01:00+01:00,90 s,1,5",
    ],
)
def test_each_way_of_saving_gives_the_clean_files_jobs(read, saved):
    assert read(saved) == [(0, 5400, 2, 0), (60, 90, 1, 5)]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("", "has no header"),
        (CLEAN.split()[0], "has no jobs"),
        (CLEAN.replace("5400", '"5,400"'), "row 2: in duration, '5,400' may have a thousands"),
        (CLEAN.replace(",", ";").replace("5400", "5.400"), "may have a thousands"),
        (CLEAN.replace("5400", "5,400"), "row 2: has a cell under no column"),
        (CLEAN.replace("5400", "1:30"), "row 2: in duration"),
        (CLEAN.replace("5400", "1 30"), "row 2: in duration, '1 30' is not"),
        (CLEAN.replace("5400", "About 90"), "row 2: in duration, 'About 90' is not"),
        (CLEAN.replace("60,", "1.79611E+09,"), "row 3: in submit, .* has lost its last digits"),
        ("submit,duration,slices\n46357.33,60,1", "row 2: .* may be a spreadsheet's date"),
        ("submit,duration,slices\n20261201,60,1", "row 2: .* may be a date"),
        ("submit,duration,slices\n0,0.0625,1", "row 2: .* share of a day"),
        ('submit,duration,slices,note\n0,60,1,"a\n0,60,1,b\n', "row 2: has an open quote"),
        (b"PK\x03\x04\x00\x8d\xff\xd8", "is not text"),
        pytest.param("," * 40_000_000, "has over 10,000,000 cells", id="commas"),
        (DATED.format("13/12/2026", "12/13/2026"), "row 2: has the day first, and .* row 3"),
        (DATED.format("1/2/2026", "1/3/2026"), "row 2: in submit, .* is ambiguous"),
        (DATED.format("Dec 1", "Dec 1"), "row 2: in submit, .* is not a time"),
        (CLEAN.replace("60,", "2026-12-01 08:00 CST,"), "row 3: .* with an offset"),
        (DATED.format("26-12-01", "26-12-02"), "row 2: .* may start with a year"),
        (DATED.format("26/12/01", "26/12/02"), "row 2: .* may start with a year"),
        (CLEAN.replace("60,", "2026-12-01 08:00 CET+1,"), "row 3: .* with an offset"),
        (CLEAN + "submit,duration,slices,priority,team\n", "row 4: has a cell under no column"),
        ("JobName|submit|duration|slices\nbatch|0|9|1", "row 2: .* add the column JobID"),
        (SACCT, "row 1: has the columns JobID, Submit, Elapsed, NNodes, .* --column duration="),
        (CLEAN.replace("5400", ""), "row 2: has no duration"),
        (CLEAN.replace("60,", "1/2/2026,"), "row 3: in submit, '1/2/2026' is ambiguous"),
        (CLEAN.replace("60,", "2026-12-01,"), "row 3: has a date"),
        (CLEAN.replace("60,", "1800000000000,"), "not milliseconds"),
        (CLEAN.replace("90,1", "90,0.5"), "row 3: in slices"),
        (CLEAN.replace("priority", "prority"), "did you mean priority"),
        (CLEAN.replace("priority", "slices"), "two columns"),
        ('{"sets": {}}', "not the output of `history --json`"),
    ],
)
def test_what_could_be_misread_is_refused(read, saved, message):
    with pytest.raises(SpecError, match=message):
        read(saved)


def test_one_date_shows_the_order_of_them_all(read):
    days = 86_400
    assert read(DATED.format("1/2/2026", "1/13/2026"))[1][0] == 11 * days + 60
    assert read(DATED.format("1/2/2026", "13/2/2026"))[1][0] == 12 * days + 60
    assert read("submit,duration,slices\n8:00 13/1/2026,9,1\n8:00 1/2/2026,9,1")[1][0] == 19 * days


def test_slurms_columns_can_be_named_and_its_steps_are_no_jobs(read):
    assert read(SACCT, "duration=Elapsed", "slices=nnodes") == [(0, 5400, 2, 0), (60, 90, 1, 0)]
    for column, message in (("length=Elapsed", "jobs have no"), ("duration", "cannot be used")):
        with pytest.raises(SpecError, match=f"--column: .*{message}"):
            read(SACCT, column)
    with pytest.raises(SpecError, match="and no nodes;"):
        read(SACCT, "duration=Elapsed", "slices=Nodes")


def test_a_history_gives_the_hours_that_were_used(read):
    """One lease began before the history, another shrinks, and two jobs' pods share a slice."""
    steps = [(0, "leased", "p", "a"), (0, "leased", "q", "a"), (0, "leased", "r", "a")]
    steps += [(500, "released", "p", "a"), (900, "expired", "q", "a"), (900, "deleted", "r", None)]
    steps += [(100, "released", "s", "b"), (200, "started", "s", "c"), (300, "started", "s", "d")]
    steps += [(400, "finished", "s", "c")]
    keys = ("time", "kind", "pool", "holder")
    events = [dict(zip(keys, it, strict=True), set="a", waited=20 * (it[3] == "c")) for it in steps]
    assert sorted(it[:3] for it in read(json.dumps({"events": events, "until": 1000}))) == [
        *((0, 100, 1), (0, 500, 1), (0, 900, 2), (180, 200, 1), (400, 600, 1))
    ]
