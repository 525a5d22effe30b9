"""A table that is written in any supported form reads back the same."""

import csv
import gzip
import io
import itertools
import json
from datetime import datetime, timedelta, timezone
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard_telemetry.inputs import records, table

START = datetime(2026, 3, 31, 23, 59, 50, tzinfo=timezone.utc)
CLOCKS = {
    "iso": lambda t: {"timestamp": t.isoformat()},
    "iso in another zone": lambda t: {
        "ts": t.astimezone(timezone(timedelta(hours=-7))).isoformat()
    },
    "nvidia-smi": lambda t: {"timestamp": t.strftime("%Y/%m/%d %H:%M:%S.000")},
    "date": lambda t: {"datetime": t.strftime("%a %b %d %H:%M:%S CEST %Y")},
    "american": lambda t: {"Date": t.strftime("%m/%d/%Y"), "Time": t.strftime("%I:%M:%S %p")},
    "german": lambda t: {"date": t.strftime("%d.%m.%y"), "time": t.strftime("%H:%M:%S")},
    "file name": lambda t: {"timestamp": t.strftime("%Y%m%d_%H%M%S")},
    "digits": lambda t: {"timestamp": t.strftime("%Y%m%d%H%M%S")},
    "time of day": lambda t: {"time": t.strftime("%H:%M:%S")},
    "unix seconds": lambda t: {"ts": t.timestamp() + 0.25},
    "unix milliseconds": lambda t: {"timestamp": int(t.timestamp()) * 1000},
    "unix nanoseconds": lambda t: {"TimeStampNs": int(t.timestamp()) * 10**9},
    "elapsed seconds": lambda t: {"t": (t - START).total_seconds()},
    "elapsed milliseconds": lambda t: {"Time (ms)": int((t - START).total_seconds()) * 1000},
}
POWERS = {
    "power.draw [W]": lambda watts: f"{watts:.2f} W",
    "Power (W)": float,
    "watts": float,
    "gpuPowerDraw": float,
    "power_mw": lambda watts: round(watts * 1000),
}
ENCODERS = [
    str.encode,
    lambda text: text.encode("utf-8-sig"),
    lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    lambda text: gzip.compress(text.encode()),
]


def as_table(rows, separator, decimal, quoting, title):
    def spelled(value):
        return str(value).replace(".", decimal) if isinstance(value, float) else value

    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n")
    writer.writerows([list(rows[0]), *(map(spelled, row.values()) for row in rows)])
    return title + text.getvalue()


@st.composite
def files(draw, rows):
    remark = draw(st.sampled_from([None, "#general", 'a, "b"; c', "été"]))
    rows = [row if remark is None else row | {"remark": remark} for row in rows]
    order = draw(st.permutations(list(rows[0])))
    rows = [{name: row[name] for name in order} for row in rows]
    if separators_per_row := draw(
        st.sampled_from([",.", ";,", ";.", "\t.", "\t,", "|.", None, None])
    ):
        quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
        text = as_table(
            rows, *separators_per_row, quoting, draw(st.sampled_from(["", "Run 3, rack 2\n\n"]))
        )
    else:
        text = "".join(json.dumps(row) + "\n" for row in rows)
    return draw(st.sampled_from(ENCODERS))(text)


def small_blocks():
    return mock.patch.object(table, "_BLOCK_CHARS", 500)


STEPS_S = st.lists(st.integers(1, 4), min_size=5, max_size=12)
WATTS = st.integers(40, 2800).map(lambda quarters: quarters / 4)


@given(st.data(), STEPS_S, st.sampled_from(list(CLOCKS)), st.sampled_from(list(POWERS)))
def test_a_power_log_reads_back_the_same(log_of, data, steps_s, clock, name):
    times_s = [0, *itertools.accumulate(steps_s)]
    gpus = range(data.draw(st.integers(1, 3)))
    watts = [[data.draw(WATTS) for _ in times_s] for _ in gpus]
    is_wide, rows = data.draw(st.booleans()), []
    for at, time_s in enumerate(times_s):
        when = CLOCKS[clock](START + timedelta(seconds=time_s))
        cells = [POWERS[name](watts[gpu][at]) for gpu in gpus]
        if is_wide:
            rows.append(when | {f"gpu{gpu} {name}": cells[gpu] for gpu in gpus})
        else:
            rows += [when | {"gpu_id": gpu, name: cells[gpu]} for gpu in gpus]
    with small_blocks(), mock.patch.object(records, "_BATCH_CHARS", 500):
        log = log_of(data.draw(files(rows)))
    assert ([gpu.number for gpu in log.gpus], log.notes) == (list(gpus), [])
    for gpu in log.gpus:
        assert gpu.time_s.tolist() == times_s
        assert gpu["power_w"].tolist() == pytest.approx(watts[gpu.number])


LENGTH_NAMES = [
    ("input_tokens", "output_tokens"),
    ("ContextTokens", "GeneratedTokens"),
    ("usage.prompt_tokens", "usage.completion_tokens"),
    ("prompt_eval_count", "eval_count"),
]


@given(st.data(), STEPS_S, st.sampled_from(list(CLOCKS)), st.sampled_from(LENGTH_NAMES))
def test_a_trace_reads_back_the_same(trace_of, data, steps_s, clock, names):
    tokens = st.integers(0, 200_000)
    requests = [
        (s, data.draw(tokens), data.draw(tokens)) for s in itertools.accumulate([0, *steps_s])
    ]
    rows = [
        CLOCKS[clock](START + timedelta(seconds=time_s)) | dict(zip(names, lengths, strict=True))
        for time_s, *lengths in data.draw(st.permutations(requests))
    ]
    if clock == "time of day":  # with no dates, only the order of the rows shows a midnight
        rows.sort(key=lambda row: (row["time"] < "12", row["time"]))
    with small_blocks(), mock.patch.object(records, "_BATCH_CHARS", 500):
        trace = trace_of(data.draw(files(rows)))
    assert [(round(r.arrival_s, 4), *r[2:4]) for r in trace.requests] == requests
