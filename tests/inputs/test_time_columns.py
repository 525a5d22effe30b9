"""Logs and traces find their times by one rule."""

import pytest


@pytest.fixture(params=["log", "trace"])
def read(request, log_of, trace_of):
    """Gives the span of three rows, and the notes."""

    def read_rows(header, row):
        text = f"{header},watts\n" + "".join(f"{row.format(n=n)},100\n" for n in (1, 2, 3))
        if request.param == "log":
            log = log_of(text)
            return log.gpus[0].time_s[-1], " ".join(log.notes)
        trace = trace_of(text)
        return trace.requests[-1].arrival_s, " ".join(trace.notes)

    return read_rows


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("date,hour", "2026-03-1{n},10:0{n}:00"),
        ("log_date,time", "2026031{n},10:0{n}:00"),
        ("Day,Local Time", "2026-03-1{n},10:0{n}:00"),
        ("updated,date,time", "2026-01-01,2026-03-1{n},10:0{n}:00"),
    ],
)
def test_a_date_and_a_time_of_day_are_joined(read, header, row):
    span_s, notes = read(header, row)
    assert (span_s, "as the date" in notes) == (2 * 86400 + 120, False)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("year,month,day,time", "2026,3,1{n},10:0{n}:00"),
        ("date,time_s", "2026-03-1{n},3600{n}"),
    ],
)
def test_a_date_that_cannot_be_joined_is_not_dropped_in_silence(read, header, row):
    assert "was not read as the date of" in read(header, row)[1]


def test_a_unix_time_needs_no_date(read):
    span_s, notes = read("date,ts", "2026-03-04,177261840{n}")
    assert (span_s, "as the date" in notes) == (2, False)
