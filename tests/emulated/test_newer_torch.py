"""This environment has a newer torch than the quick tests, which makes gloo's groups otherwise."""

from tests.engines.sglang.test_gloo import (
    test_groups_of_one_rank_work_with_one_timer_between_them,  # noqa: F401
)
