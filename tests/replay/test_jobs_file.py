"""A jobs file, as people save one."""

import json

import pytest

from tpu_pools import SpecError
from tpu_pools.replay.jobs_file import read_jobs

CLEAN = "submit,duration,slices,priority\n0,5400,2,0\n60,90,1,5\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "jobs.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        jobs = sorted(read_jobs(path), key=lambda job: job.submit)
        return [(it.submit - jobs[0].submit, it.duration, it.slices, it.priority) for it in jobs]

    return read


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", ",\n,,,,\n")),
        CLEAN.encode("utf-8-sig"),
        *(CLEAN.replace("5400", it) for it in ("5.4E+03", "5\xa0400", "1H 30M", "0-01:30:00")),
        CLEAN.replace("5400", "0 days 01:30:00").replace(",2,", ",2e0,"),
        CLEAN.replace("\n0,", "\n46357s,").replace("60,", "12h53m37s,"),
        *(
            CLEAN.replace("\n0,", "\n2026-12-01 08:00,").replace("60,", f"{day} 8:01,")
            for day in ("2026/12/1", "01.12.2026", "1 Dec 2026")
        ),
        CLEAN.upper().rstrip(),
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
        (CLEAN.encode("utf-16"), "save it as CSV in UTF-8"),
        (CLEAN.replace("5400", ""), "row 2: has no duration"),
        (CLEAN.replace("60,", "1/2/2026,"), "row 3: in submit, '1/2/2026' is not a time"),
        (CLEAN.replace("60,", "2026-12-01,"), "row 3: has a date"),
        (CLEAN.replace("60,", "1800000000000,"), "not milliseconds"),
        (CLEAN.replace("90,1", "90,0.5"), "row 3: in slices"),
        (CLEAN.replace("priority", "prority"), "did you mean priority"),
        (CLEAN.replace("priority", "slices"), "two columns"),
        (f"é\n{CLEAN}".encode("cp1252"), "save it as CSV in UTF-8"),
        ('{"sets": {}}', "not the output of `history --json`"),
    ],
)
def test_what_could_be_misread_is_refused(read, saved, message):
    with pytest.raises(SpecError, match=message):
        read(saved)


def test_a_history_gives_a_job_for_each_lease(read):
    steps = [(0, "leased", "p"), (0, "leased", "q"), (50, "released", "p"), (60, "expired", "q")]
    steps += [(70, "leased", "p"), (100, "created", "r")]
    events = [{"time": t, "kind": k, "pool": p, "set": "a", "holder": "job"} for t, k, p in steps]
    assert read(json.dumps({"events": events})) == [(0, 60, 2, 0), (70, 30, 1, 0)]
