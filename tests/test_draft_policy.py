"""What to draft and when, from rates and token ids alone."""

import pytest
import torch
from transformers import GenerationConfig, LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper

from kvoffload.generation.draft_policy import (
    Acceptance,
    Costs,
    Source,
    lost_after,
    next_source,
    should_draft,
    should_try,
    time_per_token,
    with_timings,
)
from kvoffload.generation.guesses import Guesser

PCIE = Costs(plain=0.7, draft=0.025, verify=0.75, per_token=0.001)
PAGE_CACHE = Costs(plain=0.04, draft=0.03, verify=0.05, per_token=0.001)


@pytest.mark.parametrize(
    ("costs", "acceptance", "drafts"),
    [(PCIE, 0.9, True), (PCIE, 0.4, True), (PCIE, 0.1, False), (PAGE_CACHE, 0.9, False)],
)
def test_auto_drafts_only_where_it_pays(costs, acceptance, drafts):
    assert should_draft(costs, acceptance) is drafts


def test_a_trial_may_risk_only_a_small_part_of_the_answer():
    assert should_try(Costs.expected(0.7, 0.025), 0.9, num_left=16)
    many_runs = Costs.expected(0.05, 0.002, cpu_runs=128)
    assert not should_try(many_runs, 0.9, num_left=200)
    assert should_try(many_runs, 0.9, num_left=2000)


def test_the_time_of_a_token_is_that_of_the_best_length():
    assert time_per_token(PCIE, 0.0) == PCIE.verify
    assert time_per_token(PCIE, 1.0) == pytest.approx((0.75 + 48 * 0.026) / 49)
    assert time_per_token(Costs(1, 0.3, 1, 0), 0.5) == pytest.approx(1.3 / 1.5)


def test_drafting_stops_once_it_is_behind_whatever_it_promises():
    lost = lost_after(0.0, PCIE, seconds=60, tokens=1)
    assert should_draft(PCIE, 0.9, lost)
    assert not should_draft(PCIE, 0.9, lost_after(lost, PCIE, seconds=60, tokens=1))
    assert lost_after(lost, PCIE, seconds=1, tokens=10) < 0


def test_a_draft_ends_with_its_chances_and_takes_good_matches_for_free():
    assert next_source(PCIE, worth=0.1, by_model=0.9, by_match=0.3) is Source.MODEL
    assert next_source(PCIE, worth=0.1, by_model=0.9, by_match=0.95) is Source.MATCH
    assert next_source(PCIE, worth=0.02, by_model=0.9, by_match=0.3) is Source.MATCH
    assert next_source(PCIE, worth=0.02, by_model=0.9, by_match=0.0) is None


def test_costs_and_rates_follow_what_is_measured():
    passes = [(4, 0.84), (12, 0.92), (8, 9.0), (20, 1.0)]
    costs = with_timings(Costs.expected(plain=5.0, draft=1.0), [0.02, 3.0, 0.03], passes)
    assert costs == pytest.approx(Costs(plain=0.84, draft=0.03, verify=0.84, per_token=0.01))
    assert with_timings(PCIE, [], [(0, 30.0)]) == PCIE
    assert not should_draft(with_timings(PCIE, [], [(0, 5.0)]), 0.88)
    rates = Acceptance({"kind": 0.9})
    for _ in range(40):
        rates.add("kind", is_right=False)
    assert rates["kind"] < 0.1
    for _ in range(200):
        rates.fade()
    assert rates["kind"] == pytest.approx(0.9, abs=0.01)


def test_a_match_continues_the_longest_earlier_occurrence_and_ended_rows_get_padding():
    ids = torch.tensor([[5, 6, 7, 8, 9, 7, 3, 5, 6, 7], [4, 4, 4, 4, 4, 4, 4, 4, 4, 2]])
    guesser = Guesser(ids, GenerationConfig(eos_token_id=2, pad_token_id=0), LogitsProcessorList())
    assert guesser.from_match() == ([8, 0], (Source.MATCH, 2))
    guesser.add([1, 0])
    assert guesser.from_match().kind == (Source.MATCH, 0)


def test_a_guess_foresees_the_samples_without_drawing_them():
    logits, ids = torch.randn(6, 2, 50), torch.ones(2, 1, dtype=torch.long)
    processors = LogitsProcessorList([TemperatureLogitsWarper(2.0), TopKLogitsWarper(20)])
    guesser, guesses = Guesser(ids, GenerationConfig(do_sample=True), processors), []
    guesser.begin_draft()
    for step, each in enumerate(logits):
        guesses.append([1, 1] if step == 2 else guesser.from_logits(each).tokens)  # The third is from a match.
        guesser.add(guesses[-1])
    samples = [torch.multinomial(processors(ids, each).softmax(-1), 1)[:, 0].tolist() for each in logits]
    assert guesses[:2] + guesses[3:] == samples[:2] + samples[3:]
