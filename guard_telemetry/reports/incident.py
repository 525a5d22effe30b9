"""One line of the incident log: a violation, a crash or a hang."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal

import msgspec

Time = Annotated[datetime, msgspec.Meta(tz=True)]


class Request(msgspec.Struct):
    id: str
    tokens: int | None = None  # scheduled in this step
    computed_tokens: int | None = None  # before it


class Step(msgspec.Struct):
    step: int
    phase: str  # prefill, decode, mixed or dummy
    state: str  # running, ended or failed
    began: Time
    duration_ms: float | None  # on the host. None if its rank died in it
    request_count: int
    tokens: int | None = None
    computed_tokens: int | None = None
    draft_tokens: int | None = None
    graph: str | None = None  # eager, piecewise or full
    padded_tokens: int | None = None
    requests: list[Request] = []  # the first few, but for the incident's own step


class RankState(msgspec.Struct):
    rank: int
    engine_id: str
    pid: int
    state: str  # in words: what ended it, or where it is
    step: int | None = None
    stack: str | None = None


class Xid(msgspec.Struct, frozen=True, order=True):
    gpu_uuid: str
    xid: int


class Incident(msgspec.Struct):
    format: int
    time: Time
    kind: Literal["violation", "crash", "hang"] = "violation"
    id: str = ""
    site: str | None = None
    count: Annotated[int, msgspec.Meta(ge=1)] | None = None
    index: int | None = None
    value: int | None = None
    low: int | None = None
    high: int | None = None
    step: int | None = None
    row: int | None = None
    phase: str | None = None
    rank: int | None = None
    request_id: str | None = None
    drill: bool = False
    position: int | None = None
    action: str | None = None
    mode: str | None = None
    host: str | None = None
    pid: int | None = None
    gpu_uuid: str | None = None
    engine: str | None = None
    features: tuple[str, ...] = ()
    versions: dict[str, str | None] = {}
    engine_id: str | None = None
    model: str | None = None
    gpu: str | None = None
    driver: str | None = None
    arguments: tuple[str, ...] = ()
    steps: tuple[Step, ...] = ()  # of `rank`, oldest first
    # Of crashes and hangs:
    reason: str | None = None  # one line
    exception: str | None = None
    signal: str | None = None
    xids: tuple[Xid, ...] = ()
    parted_at_step: int | None = None
    parting: str | None = None  # how the ranks differ at that step
    ranks: tuple[RankState, ...] = ()

    def __post_init__(self) -> None:
        if self.kind == "violation" and (self.site is None or self.count is None):
            raise ValueError("a violation has a site and a count")

    @property
    def requests(self) -> list[Request]:
        """Those that were hit, or that were in the step of the crash or hang."""
        if self.kind == "violation":
            return [Request(self.request_id)] if self.request_id else []
        own = (s for s in self.steps if (s.step, s.phase) == (self.step, self.phase))
        return max((step.requests for step in own), key=len, default=[])

    def concerns(self, request_id_part: str) -> bool:
        return any(request_id_part in request.id for request in self.requests)
