"""Traces that were once refused or misread, and servers' own logs."""

import json

import pytest

from guard_telemetry.cli.main import main
from guard_telemetry.errors import InputError
from guard_telemetry.replay.trace import read_trace

FORMS = (
    *("bailian_seconds.jsonl", "created_at_iso.jsonl", "date_and_time_keys.jsonl"),
    *("hash_in_first_cell.csv", "midnight_two_rows_swapped.csv", "ollama_gin.log"),
    *("seconds_under_mooncake_names.csv", "sglang_server.log"),
)
EXPORTS = (
    *("aiperf_export.jsonl", "start_and_done_events.jsonl"),
    *("vllm_bench_detailed.json", "vllm_log_requests.log"),
)


def arrivals(trace):
    return [round(request.arrival_s, 4) for request in trace.requests]


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("name", FORMS + EXPORTS)
def test_a_small_trace_gives_its_expected_figures(samples, capsys, name):
    folder = samples / ("more-forms" if name in EXPORTS else "forms")
    path, expected = str(folder / name), json.loads((folder / "EXPECTED.json").read_text())[name]
    assert main(["replay", path, "--json"]) == 0
    found = json.loads(capsys.readouterr().out) | {"arrival_span_s": arrivals(read_trace(path))[-1]}
    for key in expected.keys() & found.keys():
        assert found[key] == pytest.approx(expected[key], abs=0.001)


def test_vllms_summary_gives_no_advice(samples, capsys):
    assert main(["replay", str(samples / "more-forms" / "vllm_bench_summary.json")]) == 2
    assert "it has no arrival times" in capsys.readouterr().err


@pytest.mark.parametrize(
    "summary",
    [
        {"date": "20260304-100000", "num_prompts": 200, "total_input_tokens": 900},
        {"backend": "sglang", "completed": 200, "request_throughput": 3.3},
        {"request_throughput": {"avg": 3.3}, "start_time": "2026-03-04T10:00:00"},
        {"timestamp": "2026-03-04T10:00:00", "completed": 200, "total_input_tokens": 900},
        {"timestamp": 1772618400, "model": "m", "mean_input_tokens": 550},
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_a_benchmarks_summary_is_not_one_request(trace_of, summary, indent):
    with pytest.raises(InputError, match=r"is a summary.*it has no arrival times"):
        trace_of(json.dumps(summary, indent=indent))


@pytest.mark.parametrize(
    "content",
    [
        "Metric,avg,min,max\nRequest Latency (ms),395.1,380.0,410.5\n",
        "====== Serving Benchmark Result ======\n-----Time per Token-----\nP99 TPOT:    6.5\n",
    ],
)
def test_a_summary_for_people_is_called_so(trace_of, content):
    with pytest.raises(InputError, match="summary") as caught:
        trace_of(content)
    assert "--columns" not in str(caught.value)


@pytest.mark.parametrize("name", ["requests", "request_count", "completed"])
@pytest.mark.parametrize("first", [0, 1, 40])
def test_rows_that_each_count_many_requests_are_a_summary(trace_of, name, first):
    with pytest.raises(InputError, match=f"is a summary, going by '{name}'"):
        trace_of(f"time,{name},input_tokens\n0,{first},9000\n60,25,7000\n")


@pytest.mark.parametrize(
    ("name", "cell"),
    [("num_prompts", 1), ("completed", True), ("avg", 5), ("requests_per_second", 5)],
)
def test_a_request_may_have_a_column_that_a_summary_has(trace_of, name, cell):
    assert arrivals(trace_of(f"time,{name}\n0,{cell}\n7,{cell}\n")) == [0, 7]


def test_a_count_may_number_the_requests(trace_of):
    assert arrivals(trace_of(json_lines({"t": n, "request_count": 5 + n} for n in (0, 1)))) == [
        0,
        1,
    ]


def test_samples_of_a_metric_do_not_pass_for_requests_in_silence(trace_of):
    trace = trace_of("time_s,running\n" + "".join(f"{15 * n},3\n" for n in range(30)))
    assert "evenly spaced" in trace.notes[0]


def requests(trace):
    return [(round(r.arrival_s, 4), r.input_tokens, r.output_tokens) for r in trace.requests]


@pytest.mark.parametrize("indent", [None, 2])
def test_vllms_detailed_results_give_the_requests_that_succeeded(trace_of, indent):
    results = {"date": "20260304-100000", "num_prompts": 3, "start_times": [71.5, 0.0, 74.0]}
    results |= {"input_lens": [5, 6, 7], "output_lens": [1, 0, 3], "errors": ["", "refused", ""]}
    results["generated_texts"] = ["word " * 300_000] * 3  # longer than a line of a table may be
    trace = trace_of(json.dumps(results, indent=indent))
    assert requests(trace) == [(0, 5, 1), (2.5, 7, 3)]
    assert trace.notes[0].startswith("1 logged request(s) ran no model")


def test_aiperfs_records_give_the_requests_that_succeeded(trace_of):
    def record(at_s, **rest):
        return {"metadata": {"request_start_ns": (1_772_618_400 + at_s) * 10**9}, **rest}

    lengths = {"input_sequence_length": {"value": 5}, "output_sequence_length": {"value": 2}}
    failed = record(1, metrics={}, error={"code": 500})
    rows = (failed, record(9, metrics=lengths), record(2, metrics=lengths))
    assert requests(trace_of(json_lines(rows))) == [(0, 5, 2), (7, 5, 2)]


@pytest.mark.parametrize("name", ["event", "stage"])
@pytest.mark.parametrize("step", [1, -1], ids=["oldest first", "newest first"])
def test_events_are_joined_into_one_request_for_each_id(trace_of, name, step):
    rows = [
        "0,boot,,,",
        "1,start,a,5,",
        "3,start,b,6,",
        "4,done,b,,2",
        "8,done,a,,1",
        "9,start,c,7,",
    ]
    trace = trace_of("\n".join((f"time_s,{name},request_id,isl,osl", *rows[::step])))
    assert requests(trace) == [(0, 5, 1), (2, 6, 2)]
    assert "joined by id: 2 of the 3 requests" in trace.notes[0]


@pytest.mark.parametrize(
    "content",
    [
        "time,status\n0,start\n1,done\n",
        "time,event,id\n0,start,a\n1,done,a\n2,start,a\n3,done,a\n",
        "time,id,role\n0,a,user\n1,a,assistant\n2,b,user\n3,b,assistant\n4,c,user\n5,c,assistant\n",
    ],
)
def test_rows_of_several_kinds_that_cannot_be_joined_are_refused(trace_of, content):
    with pytest.raises(InputError, match="rows of several kinds"):
        trace_of(content)


def sorted_events(header, *rows):
    return header + "\n" + "".join(f"{row.format(n=n)}\n" for row in rows for n in range(300))


@pytest.mark.parametrize("step", [1, -1], ids=["starts first", "starts last"])
def test_events_may_be_sorted_by_kind_and_give_0_for_a_length_not_yet_known(trace_of, step):
    rows = ("{n},r{n},enqueue,100,0", "{n}.5,r{n},finish,0,9")[::step]
    trace = trace_of(sorted_events("time_s,request_id,what,isl,osl", *rows))
    assert requests(trace) == [(n, 100, 9) for n in range(300)]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("time,trace_id,what", ("{n},{n},in", "{n}.5,{n},out")),
        ("time,uuid,what", ("{n},{n},in", "{n}.5,{n},out")),
        ("time,isl,what_event", ("{n},9,start", *["{n}.5,9,token"] * 20)),
        ("time,isl,what_event", ("{n},9,llm_start", "{n}.5,9,llm_end")),
        ("time,isl,what", ("{n},9,request_sent", "{n}.5,9,request_done")),
        ("time,isl,trace_id,what", ("{n},9,{n},start", "{n}.3,9,{n},act", "{n}.6,9,{n},answer")),
        ("time,what", ("{n}.5,done", "{n},start")),
        ("time,what", ("{n},request", "{n}.5,response")),
        ("time,what_event", ("{n},in", "{n}.5,out")),
    ],
)
def test_several_kinds_are_found_past_the_first_rows(trace_of, header, rows):
    with pytest.raises(InputError, match="rows of several kinds, going by 'what"):
        trace_of(sorted_events(header, *rows))


@pytest.mark.parametrize("name", ["id", "request_id"])
def test_a_request_may_have_many_events_and_its_hash_ids_in_any_of_them(trace_of, name):
    events = [{"what": "start"}, *[{"what": "token"}] * 20, {"what": "done", "hash_ids": [7]}]
    rows = ({"time_s": n + at * n, name: n} | e for n in (0, 5) for at, e in enumerate(events))
    trace = trace_of(json_lines(rows))
    assert [(r.arrival_s, r.hash_ids) for r in trace.requests] == [(0, (7,)), (5, (7,))]


def test_a_row_for_each_token_is_not_a_request(trace_of):
    rows = "".join(f"{n}.{token},r{n},{token}\n" for n in range(30) for token in range(10))
    with pytest.raises(InputError, match="300 rows for 30 request ids"):
        trace_of("time,request_id,token_index\n" + rows)


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("time,request_id,run", ("{n},{n},warm", "1{n:03},{n},cold")),
        ("time,event,isl", ("{n},chat,9", "{n}.5,completion,9")),
        ("time,trace_id", ("{n},t", "{n}.5,t")),
        ("time,request_id,status", ("{n},a{n},done", "1{n:03},b{n},started")),
    ],
)
def test_a_label_need_not_be_an_event(trace_of, header, rows):
    assert len(trace_of(sorted_events(header, *rows)).requests) == 600


def test_a_spreadsheets_serial_days_are_read_so_with_a_note(trace_of):
    content = "time\n46158.375\n46158.5\n"
    assert arrivals(trace_of(content)) == [0, 10800]
    assert "a spreadsheet's days" in trace_of(content).notes[0]
    assert arrivals(trace_of(content, time_unit="s")) == [0, 0.125]


@pytest.mark.parametrize(
    ("days", "apart"), [(("12-31", "01-01"), 1), (("02-28", "03-01"), 1), (("02-29", "03-02"), 2)]
)
def test_vllms_own_log_gives_its_requests_though_it_has_no_year(trace_of, days, apart):
    lines = (
        "(APIServer pid=7) INFO {0} 10:00:00 [logger.py:63] Received request cmpl-1: params: ...\n"
        'INFO:     127.0.0.1:4 - "POST /v1/completions HTTP/1.1" 200 OK\n'
        "INFO {0} 10:00:05 [logger.py:63] Received request tokenize-2: params: None\n"
    )
    assert arrivals(trace_of("".join(map(lines.format, days)))) == [0, apart * 86400]


RECEIVED = "INFO 03-04 10:00:00 [logger.py:63] Received request cmpl-1: params: ...\n"
SERVED = 'INFO:     127.0.0.1:4 - "POST /v1/completions HTTP/1.1" 200 OK\n'
STATISTICS = "INFO 03-04 09:00:00 [loggers.py:127] Engine 000: Running: 0 reqs\n"


def test_requests_that_vllm_logged_for_only_part_of_a_log_hide_no_others(trace_of):
    timed = "".join(f"2026-03-04T10:00:0{s}Z {SERVED}" for s in range(5))
    assert arrivals(trace_of(RECEIVED + timed)) == [0, 1, 2, 3, 4]
    with pytest.raises(InputError, match="have no times"):
        trace_of(RECEIVED + SERVED * 5)
    assert arrivals(trace_of(SERVED * 5 + RECEIVED)) == [0], "the tail of a log"


def test_vllms_first_request_may_come_late_in_its_log(trace_of):
    assert arrivals(trace_of(STATISTICS * 70_000 + RECEIVED)) == [0]
    with pytest.raises(InputError, match="give vLLM --enable-log-requests"):
        trace_of(STATISTICS)


def test_the_blocks_of_a_trace_tell_bailians_from_mooncakes(trace_of):
    def rows(ids):
        row = {"input_length": 1024, "output_length": 1, "hash_ids": [*range(ids)]}
        return json_lines({"timestamp": at} | row for at in (0, 1500.5))

    mooncake, bailian = trace_of(rows(2)), trace_of(rows(64))
    assert (arrivals(mooncake), mooncake.hash_tokens) == ([0, 1.5005], 512)
    assert (arrivals(bailian), bailian.hash_tokens) == ([0, 1500.5], 16)
    assert "a hash id is 16 tokens" in bailian.notes[1]
    assert trace_of(rows(64), hash_tokens=32).hash_tokens == 32


def test_times_under_mooncakes_names_never_get_a_unit_in_silence(trace_of):
    header = "timestamp,input_length,output_length\n0,5,1\n"
    assert "read as milliseconds; --time-unit" in trace_of(header + "600,5,1\n").notes[0]
    with pytest.raises(InputError, match=r"may be milliseconds.*--time-unit"):
        trace_of(header + "60000.5,5,1\n")
    assert arrivals(trace_of(header + "60000.5,5,1\n", time_unit="s")) == [0, 60000.5]


@pytest.mark.parametrize(
    "clocks",
    [
        ("23:59:50", "23:59:40", "00:00:00", "00:00:10"),
        ("23:59:40", "00:00:00", "23:59:50", "00:00:10"),
        ("00:00:10", "00:00:00", "23:59:50", "23:59:40"),
    ],
)
def test_rows_out_of_order_near_midnight_add_no_day(trace_of, clocks):
    assert arrivals(trace_of("\n".join(clocks))) == [0, 10, 20, 30]


def test_times_with_no_date_that_may_be_of_several_days_get_a_note(trace_of):
    trace = trace_of("09:00:00\n17:00:00\n10:00:00\n")
    assert (arrivals(trace), "add a date column" in trace.notes[0]) == ([0, 3600, 28800], True)


def test_a_first_cell_may_begin_with_a_hash(trace_of):
    assert arrivals(trace_of("room,time\n#a,0\n# a comment, with a comma\n#b,1\n")) == [0, 1]


def test_a_first_line_that_lacks_a_key_is_named(trace_of):
    with pytest.raises(InputError, match="line 1: it has no 'output_tokens'"):
        trace_of(json_lines([{"time": 0}, {"time": 1, "output_tokens": 5}]))


def test_a_row_of_totals_is_no_request(trace_of):
    with pytest.raises(InputError, match="line 4: this is a row of totals"):
        trace_of("user,time,input_tokens\na,1,5\nb,2,5\nTotal,3,10\n")


def test_lengths_may_be_nested_and_a_prompts_text_is_no_length(trace_of):
    row = {"created": 1_772_618_400, "prompt": "Why?", "usage": {"completion_tokens": 7}}
    trace = trace_of(json_lines([row]), input_tokens=9)
    assert (trace.requests[0][2:4], trace.columns.ignored) == ((9, 7), ["prompt"])


def test_columns_names_what_the_header_does_not(saved, capsys):
    path = saved("wann,rein,raus\n0,5,1\n2,6,1\n")
    assert main(["replay", path]) == 2
    assert "its columns are 'wann, rein, raus'" in capsys.readouterr().err
    assert main(["replay", path, "--columns", "time,input,_"]) == 0
    assert (
        "Read wann as arrival time, rein as input tokens. Ignored raus." in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("header", "row", "step_s"),
    [
        ("time_ns", "150{s}000000000", 1),
        ("received_at,time", "2026-03-04 10:00:0{s},{latency}", 1),
        ("time_ms,created", "{latency},177261840{s}", 1),
        ("time,date", "{s},2026-03-04 10:00:00", 1),
        ("created_at,time", "2026-03-04,10:00:0{s}", 1),
        ("date,t", "2026-03-04,10:00:0{s}", 1),
        ("date,t", "2026-03-04 10:00:0{s},7", 1),
        ("request_date,time", "2026-03-1{s},10:00:00", 86400),
        ("logged_at", "2026-03-04 10:00:0{s}", 1),
    ],
)
def test_the_arrivals_are_found_among_other_times(trace_of, header, row, step_s):
    rows = (row.format(s=s, latency=latency) for s, latency in enumerate((0.7, 0.2, 0.5)))
    assert arrivals(trace_of("\n".join((header, *rows)))) == [0, step_s, 2 * step_s]


def test_a_first_line_that_lacks_the_date_is_named(trace_of):
    with pytest.raises(InputError, match="line 1: it has no 'date'"):
        trace_of(json_lines([{"time": "09:00:00"}, {"date": "2026-03-04", "time": "09:00:01"}]))


def test_whole_seconds_in_mooncakes_own_form_get_a_note(trace_of):
    rows = json_lines({"timestamp": s, "input_length": 9, "hash_ids": [1]} for s in range(9))
    assert "read as milliseconds; --time-unit" in trace_of(rows).notes[0]


@pytest.mark.parametrize(("key", "route"), [("method", ""), ("request", " /v1 HTTP/1.1")])
def test_an_access_log_in_json_leaves_out_its_probes(trace_of, key, route):
    methods = enumerate(("POST", "GET", "POST"))
    trace = trace_of(json_lines({"ts": s, key: m + route, "hash_ids": [s]} for s, m in methods))
    assert [(r.arrival_s, r.hash_ids) for r in trace.requests] == [(0, (0,)), (2, (2,))]


REQUESTS = [
    ("00:00", "POST", "/v1/chat/completions", 200),
    ("00:10", "GET", "/health", 200),
    ("00:20", "POST", "/api/show", 200),
    ("00:30", "POST", "/wp-login.php", 404),
    ("00:40", "POST", "/v1/completions/", 307),
    ("00:50", "POST", "/update_weights_from_disk", 200),
    ("01:00", "POST", "/generate", 500),
]
ACCESS_LINES = {
    "ollama": 'box ollama[7]: [GIN] 2026/03/04 - 10:{0} | {3} |  971.5µs | ::1 | {1}  "{2}"',
    "sglang": '[2026-03-04 10:{0}] INFO:     127.0.0.1:4 - "{1} {2} HTTP/1.1" {3} OK',
    "docker": '2026-03-04T10:{0}.123456789Z \x1b[32mINFO\x1b[0m: ::1:4 - "{1} {2} HTTP/1.1" {3} OK',
    "nginx": '192.0.2.1 - - [04/Mar/2026:10:{0} +0100] "{1} {2} HTTP/2.0" {3} 5 "-" "curl/8.5"',
}


@pytest.mark.parametrize("server", ACCESS_LINES)
def test_a_servers_log_gives_the_requests_that_ran_the_model(trace_of, server):
    start_up = "2026/03/04 09:59:00 loading, time, input\n" * 150
    trace = trace_of(start_up + "\n".join(ACCESS_LINES[server].format(*r) for r in REQUESTS))
    assert arrivals(trace) == [0, 60]
    assert trace.notes[0].startswith("5 logged request(s) ran no model")
    assert "The trace has no input lengths: each is 1000 (--input-tokens)." in trace.notes


@pytest.mark.parametrize("server", ["ollama", "sglang", "nginx"])
def test_dockers_own_log_file_gives_the_servers_requests(trace_of, server):
    lines = ["loading", *(ACCESS_LINES[server].format(*request) for request in REQUESTS)]
    rows = ({"log": f"{line}\n", "time": "2026-03-04T11:00:00Z"} for line in lines)
    content = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert arrivals(trace_of(content)) == [0, 60]


def test_neither_scanners_nor_the_start_of_nginx_are_requests(trace_of):
    others = (
        "/docker-entrypoint.sh: Configuration complete; ready for start up\n"
        '2026/03/04 10:00:01 [error] 7#7: *1 timed out, request: "POST /generate HTTP/1.1"\n'
        '192.0.2.9 - - [04/Mar/2026:10:00:09 +0100] "\\x16\\x03\\x01" 400 157 "-" "-"\n'
    )
    assert arrivals(trace_of(others + ACCESS_LINES["nginx"].format(*REQUESTS[0]))) == [0]


def test_ollamas_log_may_be_saved_in_a_windows_code_page(trace_of):
    assert arrivals(trace_of(ACCESS_LINES["ollama"].format(*REQUESTS[0]).encode("cp1252"))) == [0]


@pytest.mark.parametrize("before", ["", ACCESS_LINES["sglang"].format(*REQUESTS[0]) + "\n"])
def test_access_lines_with_no_times_get_a_remedy(trace_of, before):
    with pytest.raises(InputError, match="have no times: have docker logs"):
        trace_of(before + 'INFO:     127.0.0.1:4 - "POST /v1/completions HTTP/1.1" 200 OK\n')


def test_ollama_logs_a_request_as_it_ends(trace_of):
    line = '[GIN] 2026/03/04 - 10:{} | 200 | {} | ::1 | POST "/api/chat"\n'
    assert arrivals(trace_of(line.format("01:00", "500ms") + line.format("01:30", "1m5s"))) == [
        0,
        34.5,
    ]


@pytest.mark.parametrize("server", ACCESS_LINES)
def test_a_log_of_probes_alone_is_refused(trace_of, server):
    with pytest.raises(InputError, match="no request that ran the model"):
        trace_of(ACCESS_LINES[server].format(*REQUESTS[1]))
