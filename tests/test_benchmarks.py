"""The benchmarks' page, and the ideal fleet that it compares the line with."""

from benchmarks import ideal, results, tables
from benchmarks.ideal import CREATE, DELETE, Job


def test_the_page_shows_the_stored_figures():
    page = tables.PAGE.read_text()
    assert page.count("<!--bench:") == 6
    assert tables.rewritten(page, results.load()) == page


def test_the_ideal_fleet_reuses_a_slice_and_lets_no_job_pass():
    jobs = [Job(0, 100, 8), Job(1000, 100, 8), Job(1010, 100, 16), Job(1020, 100, 8)]
    third_starts = 1100 + DELETE + CREATE
    fourth_starts = third_starts + 100 + DELETE + CREATE
    assert ideal.waits(jobs, 16) == [CREATE, 0, third_starts - 1010, fourth_starts - 1020]
