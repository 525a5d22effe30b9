"""Lets SGLang's loop sleep while it is idle or paused, and wakes every rank for a request.

The ranks pass through the loop in lockstep, so they can vote at the same pass. Once all have been
quiet, those that have an inbox wait on it, and the others wait for them in the next vote. A vote
is a collective on the CPU, and blocks without spinning. Under data-parallel attention several
ranks have an inbox, and the first to wake rings the others.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed

from guard_telemetry.engines import savings
from guard_telemetry.engines.coverage import REMEDY
from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.sglang import model, peers, seams
from guard_telemetry.engines.sglang.doorbell import Doorbell

NAME = "sleeping_loop"
NAP_MS = 500  # between two rounds of SGLang's idle housekeeping
PASSES_PER_VOTE = 32
_KEY = "guard_telemetry/sleeps/{}"
_NO_INBOX = "-"
_FAILED = -1  # a vote, below no and yes


def let_sleep(scheduler: Any) -> None:
    if missing := seams.SLEEPING_SCHEDULER.missing_from(scheduler):
        savings.say_failed(NAME, f"this SGLang has no {', '.join(missing)}. {REMEDY}")
    elif obstacle := _obstacle(scheduler):
        savings.say_failed(NAME, f"{obstacle}; SGLang's --sleep-on-idle may help")
    elif model.setting_group("parallel").pp_rank:
        savings.say_made(NAME, "this pipeline stage waits for the first, which sleeps")
    else:
        Sleeper(scheduler)


def _obstacle(scheduler: Any) -> str | None:
    parallel, variables = model.setting_group("parallel"), seams.VARIABLES.load()
    has_inboxes = parallel.attn_dp_size > 1
    may_drift = (
        parallel.enable_dp_attention_local_control_broadcast
        or variables.SGLANG_SCHEDULER_SKIP_ALL_GATHER.get()
    )
    obstacles = {
        "the Rust server has no inbox to wait on": variables.SGLANG_RUST_SERVER.get(),
        "elastic expert parallelism changes the ranks": model.is_elastic(),
        "the loop has to poll a separate encoder": scheduler.mm_receiver is not None,
        "data-parallel ranks cannot wake each other across hosts": has_inboxes
        and parallel.nnodes > 1,
        "its data-parallel ranks do not run in lockstep": has_inboxes and may_drift,
        "the ranks of a later pipeline stage spin on shared memory": (
            parallel.pp_rank and variables.SGLANG_OPT_SCHEDULER_SHM_SYNC.get()
        ),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


class Sleeper:
    """One rank's part. Whatever fails here, it goes on voting, since the others wait for that."""

    def __init__(self, scheduler: Any) -> None:
        parallel = model.setting_group("parallel")
        self._scheduler, self._group = scheduler, scheduler.tp_group
        self._inbox = scheduler.ipc_channels.recv_from_tokenizer
        self._bell = Doorbell()
        zmq = importlib.import_module("zmq")
        self._poller = zmq.Poller()
        for source in () if self._inbox is None else (self._inbox, self._bell.fileno()):
            self._poller.register(source, zmq.POLLIN)
        # There a whole pass gathers from every rank, on the GPU unless the schedule overlaps.
        # Later pipeline stages do need passes, or they would time out.
        self._skips_passes = parallel.attn_dp_size > 1 and parallel.pp_size == 1
        self._passes_to_vote = PASSES_PER_VOTE
        self._inputs = 0
        self._work_at_last_vote: tuple[int, int] | None = None
        self._has_met = self._has_failed = False

        self._hooks = hooks = Hooks(self._on_failure)
        self._is_quiet = hooks.contained("the idle loop", self._stayed_quiet)
        self._sleeps_through = hooks.contained("the idle loop", self._nap)
        own_sleeper = scheduler.idle_sleeper and scheduler.idle_sleeper.poller
        if self._group.world_size > 1:
            address = _NO_INBOX if self._inbox is None else self._bell.address
            peers.store().set(_KEY.format(distributed.get_rank()), address)
        hooks.around(scheduler, "ingest_requests", self._ingest)
        if own_sleeper:
            hooks.around(own_sleeper, "poll", self._poll_once_failed)

    def _poll_once_failed(self, poll: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The wait of --sleep-on-idle would not hear the bell, but is better than none."""
        return poll(*args, **kwargs) if self._has_failed else []

    def _ingest(self, ingest: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._passes_to_vote -= 1
        if not self._passes_to_vote:
            is_undisturbed = (self._has_met or self._meet()) and self._rest()
            self._passes_to_vote = 1 if is_undisturbed else PASSES_PER_VOTE
        received = ingest(*args, **kwargs)
        self._inputs += bool(received)
        return received

    def _meet(self) -> bool:
        """A vote hangs unless every rank joins it. By now each has signed up, or never will."""
        if self._group.world_size > 1:
            keys = [_KEY.format(rank) for rank in self._group.ranks]
            if not peers.store().check(keys):
                self._hooks.remove()
                savings.say_failed(NAME, "another rank does not make it; see that rank's log")
                return False
            addresses = {peers.store().get(key).decode() for key in keys}
            self._bell.others = addresses - {_NO_INBOX, self._bell.address}
        self._has_met = True
        savings.say_made(NAME, "the loop sleeps while it is idle or paused")
        return True

    def _rest(self) -> bool:
        """Sleep if every rank may. False if one may not, or has been woken."""
        while self._all(self._is_quiet()):
            is_undisturbed = self._all(self._sleeps_through())
            self._bell.clear()  # no rank rings between a nap's vote and the next vote
            if not (is_undisturbed and self._skips_passes):
                return is_undisturbed
            self._keep_house()
        return False

    def _stayed_quiet(self) -> bool:
        scheduler, before = self._scheduler, self._work_at_last_vote
        self._work_at_last_vote = (scheduler.forward_ct, self._inputs)
        if self._work_at_last_vote != before:
            return False
        is_idle = scheduler.pause_state.paused or scheduler.is_fully_idle()
        polled = (scheduler.deferred_responses, scheduler.input_blocker)  # these ring no inbox
        return is_idle and not any(each is not None and each.has_pending() for each in polled)

    def _nap(self) -> bool:
        """True if this rank's inbox is still empty after it."""
        if self._inbox is None:
            return True
        ready = dict(self._poller.poll(NAP_MS))
        if self._bell.fileno() not in ready:
            # Also at the nap's end: a rank that waits in the vote does not watch its inbox.
            self._bell.ring()
        return self._inbox not in ready

    def _keep_house(self) -> None:
        """What an idle pass does, less its collectives."""
        scheduler = self._scheduler
        scheduler.process_input_requests([])
        if scheduler.pause_state.paused:
            scheduler._record_scheduler_state_for_paused_engine()
        else:
            scheduler.on_idle()

    def _all(self, vote: bool | None) -> bool:
        """Also tells every rank of one's failure, after which none sleeps here again."""
        least = _FAILED if self._has_failed else int(bool(vote))
        if self._group.world_size > 1:
            votes = torch.tensor([least], dtype=torch.int64, device="cpu")
            distributed.all_reduce(votes, distributed.ReduceOp.MIN, self._group.cpu_group)
            least = int(votes)
        self._has_failed = least == _FAILED
        return least > 0

    def _on_failure(self, _: str, error: Exception) -> None:
        self._has_failed = True
        savings.say_failed(NAME, f"it failed with {error!r}. {REMEDY}")
