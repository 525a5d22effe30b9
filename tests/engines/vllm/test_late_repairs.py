import contextlib
import os
import uuid

import pytest

from guard_telemetry.engines.repairs import Repair
from guard_telemetry.engines.vllm.late_repairs import RepairReceiver, RepairSender


def repairs_of(count):
    return [Repair(f"request-{n}", n, ("token_ids",), step=n) for n in range(count)]


@pytest.fixture
def channel():
    key = uuid.uuid4().hex
    with contextlib.closing(RepairReceiver(key)) as receiver:
        yield RepairSender(key), receiver


def test_repairs_arrive_once_and_an_empty_channel_does_not_block(channel):
    sender, receiver = channel
    repairs = repairs_of(100)
    sender.send(repairs)
    assert receiver.take() == repairs
    assert receiver.take() == []


def test_what_a_busy_scheduler_has_no_room_for_goes_with_the_next_message(channel):
    sender, receiver = channel
    repairs = repairs_of(10_000)
    sender.send(repairs)
    arrived = receiver.take()
    assert 0 < len(arrived) < len(repairs)
    for _ in range(100):
        sender.send([])
        arrived += receiver.take()
    assert arrived == repairs


def test_another_users_message_is_ignored(channel, monkeypatch):
    sender, receiver = channel
    sender.send(repairs_of(1))
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    assert receiver.take() == []


def test_a_scheduler_that_cannot_be_reached_is_named_once(caplog):
    sender = RepairSender(uuid.uuid4().hex)
    sender.send(repairs_of(1))
    sender.send(repairs_of(1))
    assert caplog.text.count("could not tell the scheduler") == 1
