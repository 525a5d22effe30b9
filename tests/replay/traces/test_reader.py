import gzip
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guard_telemetry.errors import InputError
from guard_telemetry.replay.fleet import Fleet, serve
from guard_telemetry.replay.trace import TRACE, ReadOptions, read_trace, synthesize


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace.csv"

    def read(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(str(path), ReadOptions(**options))

    return read


def arrivals(trace):
    return [round(request.arrival_s, 4) for request in trace.requests]


PLAIN = "time,input_tokens,output_tokens\n0,1200,40\n1.5,1100,7\n90.25,300,1\n"
FORMS = {
    "plain": PLAIN,
    "azure": "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 23:59:00.1000000,1200,40\r\n"
    "2023-11-16 23:59:01.6000000,1100,7\r\n2023-11-17 00:00:30.3500000,300,1\r\n",
    "vidur": "arrived_at,num_prefill_tokens,num_decode_tokens\n0,1200,40\n1.5,1100,7\n90.25,300,1",
    "mooncake": "\n".join(
        json.dumps({"timestamp": ms, "input_length": i, "output_length": o, "hash_ids": [0]})
        for ms, i, o in ((0, 1200, 40), (1500, 1100, 7), (90250, 300, 1))
    ),
    "unsorted": "output,Arrival time (ms),input\n1,90250,300\n40,0,1200\n7,1500,1100\n",
    "no header": "0,1200,40\n1.5,1100,7\n90.25,300,1\n",
    "a comma after each row": PLAIN.replace("\n", ",\n"),
    "header as a comment": "# t,output,input\n0,40,1200\n# lunch\n1.5,7,1100\n90.25,1,300\n",
    "german spreadsheet": "\ufeffRequests;;\r\nDate: 01.05.2025;;\r\n;;\r\ntime;input;output\r\n"
    "0;1.200;40\r\n1,5;1.100;7\r\n90,25;300;1\r\n;;\r\n",
    "american spreadsheet": 'Date,Time,Input,Output\n1/2/2025,12:59:00 PM,"1,200",40.0\n'
    '1/2/2025,12:59:01.5 PM,"1,100",7.0\n1/2/2025,1:00:30.25 PM,300,1.0\n',
    "zones": "timestamp\tisl\tosl\n2025-03-30T00:59:00Z\t1200\t40\n"
    "2025-03-30T01:59:01.5+01:00\t1100\t7\n2025-03-29T20:00:30.25-0500\t300\t1\n",
    "unix milliseconds": "ts,isl,osl\n1700000000000,1200,40\n1700000001500,1100,7\n"
    "1700000090250,300,1\n",
    "past midnight": "time,isl,osl\n23:59:00,1200,40\n23:59:01.5,1100,7\n00:00:30.25,300,1\n",
    "two files joined": "time,isl,osl\n0,1200,40\n1.5,1100,7\ntime,isl,osl\n90.25,300,1\n",
    "utf-16": PLAIN.encode("utf-16"),
    "gzip": gzip.compress(PLAIN.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_requests(read, form):
    rows = [(r.id, round(r.arrival_s, 4), *r[2:4]) for r in read(FORMS[form]).requests]
    assert rows == [(0, 0, 1200, 40), (1, 1.5, 1100, 7), (2, 90.25, 300, 1)]


@pytest.mark.parametrize(
    "content",
    [
        "100\n102\n160\n",
        "timestamp\n100,0\n102,0\n160,0\n",
        "2025-01-31 09:00:00\n2025-01-31 09:00:02\n2025-01-31 09:01:00\n",
        "status,time,path\n200,100,/v1\n200,102,/v1\n200,160,/v1\n",
        "".join(
            f'192.0.2.1 - - [31/Jan/2025:09:{at} +0100] "POST /v1/completions HTTP/1.1" 200 5\n'
            for at in ("00:00", "00:02", "01:00")
        ),
    ],
)
def test_arrival_times_alone_take_the_given_lengths_and_say_so(read, content):
    result = read(content, input_tokens=64, output_tokens=8)
    assert arrivals(result) == [0, 2, 60]
    assert {request[2:4] for request in result.requests} == {(64, 8)}
    assert "The trace has no output lengths: each is 8 (--output-tokens)." in result.notes


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (PLAIN + "\n91,many,1\n", "line 6: 'many' is not a whole number"),
        (PLAIN + "91,-5,1\n", "line 5: '-5' is not a whole number"),
        (PLAIN + "91,2.5,1\n", "line 5: '2.5' is not a whole number"),
        (PLAIN + "nan,5,1\n", "line 5: 'nan' is not a number"),
        (PLAIN + "#DIV/0!,5,1\n", "line 5: '#DIV/0!' is not a number"),
        (PLAIN + "91,5\n", "line 5: it has 2 cells, not 3"),
        (PLAIN + "91,5,5,1\n", "line 5: it has 4 cells, not 3"),
        (PLAIN + '91,"5,1\n', "line 5: this is not CSV"),
        (PLAIN + "1700000000,5,1\n", "line 5: '1700000000' makes the trace over 400 days"),
        ("time\n2025-01-31 09:00\n2025-02-31 09:00\n", "line 3: '2025-02-31 09:00' is not a date"),
        ("time,isl,osl\n15:46.7,5,1\n", "line 2: '15:46.7' is not a number, or a date"),
        ('{"timestamp": 0, "input_length": 5}\n{"timestamp": 1}', "line 2: it has no 'input_len"),
        ('{"timestamp": 0}\n{"timestamp": 1, "hash', "line 2: expected a whole request"),
        ('{"timestamp": 0, "hash_ids": [[1]]}', "line 1: expected a whole request"),
        ('[{"timestamp": 0}]', "line 1: this is a JSON array"),
        ("name,colour\nx,red\n", "line 1: found no column of arrival times"),
        (b"PK\x03\x04\x00\x00", "line 1: this is not a text file"),
        ("0,1200\n1.5,1100\n", "has no header; name its columns in order"),
        ("time,isl,osl\n", "holds no request"),
    ],
)
def test_a_bad_row_is_named_by_line(read, content, problem):
    with pytest.raises(InputError, match=problem):
        read(content)


def test_a_date_or_number_with_two_readings_is_not_guessed(read):
    dates, numbers = "time\n01/02/2025 23:00\n02/02/2025 01:00\n", "time;isl\n1,250;5\n2,500;5\n"
    with pytest.raises(InputError, match=r"line 3: .* two ways: say which with --date-order"):
        read(dates)
    with pytest.raises(InputError, match=r"line 2: .* two ways: say which with --decimal"):
        read(numbers)
    assert arrivals(read(dates, date_order="dmy")) == [0, 7200]
    assert arrivals(read(dates + "13/02/2025 01:00\n"))[1] == 7200
    assert arrivals(read(numbers, decimal=",")) == [0, 1.25]


def test_times_that_a_spreadsheet_cut_to_the_minute_get_a_warning(read):
    result = read("time\n" + "".join(f"11/16/2023 18:{n // 4:02}\n" for n in range(40)))
    assert "The times have no seconds" in result.notes[0]


def test_a_trace_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("guard_telemetry.replay.trace.TRACE", replace(TRACE, max_rows=100))
    with pytest.raises(InputError, match="over 100 rows"):
        read("1\n" * 1000)


PIECES = [*'0159,;.:-/"\n\t[]{}#e ', "1e999", "time", "\r", "\0", "pm", "2025-01-31", "null", "²"]


@settings(max_examples=500)
@given(
    st.sampled_from([form for form in FORMS.values() if isinstance(form, str)]),
    st.lists(
        st.tuples(st.integers(0, 200), st.integers(0, 9), st.sampled_from(PIECES)), max_size=4
    ),
)
def test_a_damaged_trace_reads_or_gives_one_clear_line(read, content, edits):
    for at, length, piece in edits:
        content = content[:at] + piece + content[at + length :]
    try:
        times_s = arrivals(read(content))
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert times_s[0] == 0 and times_s == sorted(times_s)


# Dynamo 1.6.1 with its SGLang backend and our defaults, from benchmarks/replay.py.
DYNAMO = {
    "azure_2023_code.csv": (0, 522.0, 0.2252),
    "azure_2023_conv.csv": (0, 216.7, 0.04052),
    "mooncake_conversation.jsonl": (0.04471, 451.9, 51.12),
    "mooncake_synthetic.jsonl": (0.01345, 294.9, 6.831),
    "vidur_splitwise_conv.csv": (0, 216.7, 0.04052),
}


@pytest.mark.parametrize("name", DYNAMO)
def test_the_default_engine_serves_a_public_trace_as_dynamo_does(samples, name):
    expected = json.loads((samples / "traces" / "EXPECTED.json").read_text())[name]
    requests = read_trace(str(samples / "traces" / name)).requests
    service = serve(requests, Fleet())
    assert requests[-1].arrival_s == pytest.approx(expected["span_s"])
    assert service.completed == expected["requests"]
    assert service.input_tokens == expected["input_tokens"]
    assert service.output_tokens == expected["output_tokens"]
    reuse = service.reused_tokens / service.input_tokens
    assert (reuse, service.duration_s, service.ttft.mean_s()) == pytest.approx(DYNAMO[name], 0.05)


def test_patterns_keep_their_hours_rates_and_mean_lengths():
    week = synthesize("office-hours", 7 * 86400, 0.25, ReadOptions(500, 20)).requests
    assert len(week) == pytest.approx(5 * 8 * 3600 * 0.1 * 0.25, 0.05)
    assert {r.arrival_s // 3600 % 24 for r in week} == set(range(9, 17))
    assert {r.arrival_s // 86400 for r in week} == set(range(5))
    assert sum(r.input_tokens for r in week) / len(week) == pytest.approx(500, 0.05)
    bursts = synthesize("bursty", 900, 1, ReadOptions())
    assert {r.arrival_s // 30 for r in bursts.requests} == {0, 10, 20}
    assert bursts == synthesize("bursty", 900, 1, ReadOptions())
    assert bursts.requests != synthesize("bursty", 900, 1, ReadOptions(), seed=1).requests
