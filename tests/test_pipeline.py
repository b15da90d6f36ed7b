"""Models loaded with `pp_size` or `tp_size`, on gloo. Starting ranks is slow, so each size starts once."""

import pytest

from tests.ranks import launch

PASSING = [
    *(f"family:{name}" for name in ("llama", "granite", "gemma3_text", "qwen3_5_text", "bamba")),
    "holds_its_own_layers_and_reuses_them",
    "groups_take_turns",
    "sampling",
    "rows_stop_apart",
    "processors_streamers_and_stop_strings",
    "modes_without_overlap",
    "a_rank_raises:0",
    "a_rank_raises:1",
]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_ranks_match_the_unsplit_model_and_fail_together(size, tmp_path):
    passing = [*PASSING, f"a_rank_raises:{size - 1}", *["tensor_parallel"] * (size == 2)]
    others = ["family:gemma4_text", "ranks_seeded_apart", "ranks_given_other_prompts"]
    reports = launch(tmp_path, size, *dict.fromkeys(passing), *others)
    for report in reports:
        assert {name: report[name] for name in passing if report[name] != "passed"} == {}
        assert report["family:gemma4_text"].startswith("UnsupportedModelError")
        assert isinstance(report["ranks_seeded_apart"], list)
        assert report["ranks_seeded_apart"] == reports[0]["ranks_seeded_apart"]
        assert report["ranks_given_other_prompts"].startswith("KVOffloadError")
    assert "same arguments" in reports[1]["ranks_given_other_prompts"]


def test_the_others_end_when_a_rank_is_killed(tmp_path):
    first, killed, last = launch(tmp_path, 3, "a_rank_is_killed")
    assert not killed
    for report in (first, last):
        assert report["a_rank_is_killed"].startswith("KVOffloadError: Rank")
        assert "lost rank" in report["a_rank_is_killed"]
