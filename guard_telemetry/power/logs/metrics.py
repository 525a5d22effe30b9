"""Joins series of one metric each, as monitoring systems export them, into a row for each sample.

They come in a long table that names the metric in each row, or with a column for each series.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pandas as pd

from guard_telemetry.errors import InputError
from guard_telemetry.inputs.names import listed
from guard_telemetry.inputs.records import RecordTable
from guard_telemetry.inputs.table import Block, Table
from guard_telemetry.power.logs.columns import LABELS, is_reading, labels_in, series_labels

_GAPS = ("", "undefined", "null")  # where Grafana has joined series that have no value


def expand_prometheus(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The answer to a range query, as a long table."""
    if not (isinstance(data := document.get("data"), dict) and "resultType" in data):
        yield document
        return
    if data["resultType"] != "matrix" or not data["result"]:
        raise InputError("this answer has no history: ask query_range for DCGM_FI_DEV_POWER_USAGE")
    for series in data["result"]:
        labels = series_labels(series["metric"])
        yield from ({"timestamp": at, "value": value} | labels for at, value in series["values"])


def join_metrics(table: Table) -> Table:
    """Any other table is left as it is."""
    found = table.subject.find_columns(table.labels) | table.find_columns()
    places = {meaning: columns[0].place for meaning, columns in found.items()}
    times = {at: table.names[at] for k, at in places.items() if k in ("date", "time", "elapsed_s")}
    series = {at: labels for at, labels in enumerate(map(labels_in, table.names)) if labels}
    if "metric" in places and places.get("power_w", places.get("value")) == places.get("value", -1):
        long = _read(table, times | {places[k]: k for k in ("value", *LABELS) if k in places})
        if "power_w" in found and long["metric"].nunique() == 1:  # --columns says what it is
            long["metric"] = found["power_w"][0].name
    elif series:
        wide = _read(table, times | {place: str(place) for place in series})
        parts = (wide[[*times.values()]].assign(value=wide[str(at)], **series[at]) for at in series)
        long = pd.concat(parts).sort_index(kind="stable")
    else:
        return table
    rows = _join(table, long.reindex(columns=[*times.values(), "value", *LABELS], fill_value=""))
    names = [*rows]
    records = ((1, ", ".join(row), dict(zip(names, row, strict=True))) for row in rows.to_numpy())
    return RecordTable(table.lines, table.subject, Block(1, ""), lambda _: records).replacing(table)


def _read(table: Table, names: dict[int, str]) -> pd.DataFrame:
    chunks = table.chunks((), raw=names)
    frames = [pd.DataFrame({name: it.texts(at) for at, name in names.items()}) for it in chunks]
    if not frames:
        raise table.no_rows()
    return pd.concat(frames, ignore_index=True).fillna("").astype(str)


def _join(table: Table, long: pd.DataFrame) -> pd.DataFrame:
    times = [name for name in long if name not in ("value", *LABELS)]
    long["metric"] += (" [" + long["unit"] + "]").where(long["unit"] != "", "")
    if (metrics := long["metric"].unique().tolist()) == [""]:  # as after sum() or avg()
        table.note("the series name no metric, and were read as power in watts")
        long["metric"], metrics = "power_w", ["power_w"]
    long = long[long["metric"].isin([*filter(is_reading, metrics)]) & ~long["value"].isin(_GAPS)]
    if long.empty or not times:
        raise InputError(
            f"{table.source} has no series of power over time; its metrics are "
            f"{listed(metrics)!r}: export one such as DCGM_FI_DEV_POWER_USAGE, with its times"
        )
    card = long["uuid"].where(long["uuid"] != "", long["host"] + " " + long["gpu"])
    if card.nunique() > long["gpu"].nunique():
        table.note("the series are of several hosts or runs, so their GPUs were numbered anew")
        names = long["name"] + " " + long["host"] + (" GPU " + long["gpu"]).replace(" GPU ", "")
        long = long.assign(gpu=pd.factorize(card)[0].astype(str), name=names.str.strip())
    keys = [*times, "gpu"]
    long = long.drop_duplicates([*keys, "metric", "value"])  # each MIG instance repeats its card's
    if (repeats := long.duplicated([*keys, "metric"])).mean() > 0.1:
        raise InputError(
            f"{table.source} has several values of {long['metric'][repeats].iloc[0]!r} for one "
            "time and GPU: keep one series for each GPU"
        )
    if repeats.any():
        table.note(f"{repeats.sum()} second value(s) for one time and GPU were left out")
    values = long[~repeats].pivot(index=keys, columns="metric", values="value")
    # Another metric may have times of its own, which would pass for samples.
    power = [column.name for column in table.subject.find_columns([*values]).get("power_w", [])]
    rows = long[long["metric"].isin(power or metrics)].drop_duplicates(keys)
    if len(times) == 1 and rows[times[0]].str.match(r"\d{4}-|\d{10}").all():
        rows = rows.sort_values(times, kind="stable")  # a GPU's series changes with its pod
    labels = [label for label in ("gpu", "uuid", "name") if (rows[label] != "").any()]
    return rows.join(values, on=keys)[[*times, *labels, *values]].fillna("")
