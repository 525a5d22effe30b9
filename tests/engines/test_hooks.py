import functools

from guard_telemetry.engines.hooks import Hooks, around_class
from guard_telemetry.engines.seam import Seam


class Runner:
    limit = 1

    def run(self, batch, original=None):
        return [batch, original]


def test_hooks_see_the_call_and_leave_its_result_alone():
    runner, seen, hooks = Runner(), [], Hooks()
    hooks.before(runner, "run", lambda *args, **kwargs: seen.append((args, kwargs)))
    hooks.after(runner, "run", lambda result, *_, **__: seen.append(result))
    assert runner.run(1, original=2) == [1, 2]
    assert seen == [((1,), {"original": 2}), [1, 2]]
    hooks.remove()
    assert vars(runner) == {}


def test_a_hook_that_fails_is_reported_once_and_the_engine_goes_on(caplog):
    runner, failures = Runner(), []
    Hooks(lambda name, error: failures.append(name)).before(runner, "run", lambda _: 1 / 0)
    assert runner.run(1) == runner.run(1) == [1, None]
    assert failures == ["run"]
    assert caplog.text.count("hook on run failed") == 1


def test_a_later_patch_to_the_class_still_runs_inside_the_hook(monkeypatch):
    runner, seen = Runner(), []
    Hooks().after(runner, "run", lambda result, _: seen.append(result))
    monkeypatch.setattr(Runner, "run", lambda self, batch: "patched")
    assert [runner.run(1)] == seen == ["patched"]


def test_removing_hooks_keeps_someone_elses_wrapper():
    runner, hooks = Runner(), Hooks()
    hooks.before(runner, "run", print)
    theirs = runner.run = functools.partial(runner.run)
    hooks.remove()
    assert runner.run is theirs


def test_a_seam_names_what_is_missing():
    assert Seam("m:Runner", {"run": ("batch",)}, ("limit",)).missing_from(Runner()) == []
    moved = Seam("m:Runner", {"run": ("step",), "stop": ()}, ("size",))
    assert moved.missing_from(Runner()) == ["Runner.size", "Runner.run(step)", "Runner.stop()"]


def test_a_class_is_hooked_once_by_each_hook_also_at_a_classmethod():
    class Engine:
        def __init__(self, size):
            self.size = size

        @classmethod
        def launch(cls):
            return [cls]

    def doubled(original, *args):
        return original(*args) * 2

    def grown(original, engine, size):
        original(engine, size + 1)

    for _ in range(2):
        around_class(Engine, "__init__", grown)
        around_class(Engine, "launch", doubled)
    assert (Engine(1).size, Engine.launch()) == (2, [Engine, Engine])


class Rope:
    def __init__(self):
        self.base = 1
        self.register_buffer("table")


def test_with_no_instance_a_seam_is_looked_for_in_the_class():
    seam = Seam(f"{__name__}:Rope", at="absent").uses("base table size", run="")
    assert seam.missing(object()) == ["Rope.size", "Rope.run()"]
    assert Seam("no_such_engine:Rope").missing(None) == ["no_such_engine.Rope"]
