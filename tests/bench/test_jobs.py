"""The benchmark's whole jobs, each at its tiny size."""

import cProfile
import itertools
import math
import pstats
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import snugattn
from snugattn._bench.jobs import models, race, steps
from snugattn._bench.jobs.catalog import BY_NAME, MAIN, Way
from snugattn._cli.bench import switched

CPU = torch.device("cpu")
PLAIN_TORCH = BY_NAME["more-job-transformer"].shrunk()
CALLS = {"sd15": 20, "sdxl": 14, "flux": 6, "wan": 2, "llama": 2, "bert": 2, "minilm": 2, "vit": 2, "transformer": 3}


def tiny(name):
    job = BY_NAME[name]
    pytest.importorskip(models.ARCHITECTURES[job.model].library)
    if job.task == "lora":
        pytest.importorskip("peft")
    return job.shrunk()


@pytest.mark.parametrize("name", BY_NAME)
def test_every_way_in_serves_all_of_a_jobs_attention(name):
    job = tiny(name)
    found = race.measure(job, CPU, switched, list(Way), 1)
    calls = CALLS[job.model] * (16 if job.task.startswith("generate") else 1)
    ways = {"diffusers": 2, "transformers": 3, "torch.nn": 1}[models.ARCHITECTURES[job.model].library]
    assert [sum(way["calls"].values()) for way in found["ways"].values()] == [calls] * ways
    assert found["in_mean"] == (BY_NAME[name] in MAIN)


@pytest.mark.parametrize(
    ("name", "millions", "trained"),
    [("job-sd15-lora", 861, 1_594_368), ("job-llama-lora", 1237, 1_703_936), ("job-bert-train", 109, 109_483_778)],
)
def test_a_real_model_is_built_on_the_device_in_half_precision(name, millions, trained):
    tiny(name)
    weights = list(steps.build(BY_NAME[name], torch.device("meta")).model.parameters())
    assert {(weight.device.type, weight.element_size()) for weight in weights} == {("meta", 2)}
    assert sum(weight.numel() for weight in weights) // 10**6 == millions
    assert sum(weight.numel() for weight in weights if weight.requires_grad) == trained
    assert torch.get_default_dtype() == torch.float32


def test_a_lora_step_changes_the_adapters_and_nothing_else():
    built = steps.build(tiny("job-llama-lora"), CPU)
    before = {name: weight.clone() for name, weight in built.model.named_parameters()}
    built.step()
    changed = {name for name, weight in built.model.named_parameters() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if "lora_" in name} != set()


def test_pairs_alternate_and_neither_the_warm_up_nor_a_switch_is_timed(monkeypatch):
    clock, order = SimpleNamespace(now=0.0), []
    seconds = {False: iter([900, 2, 6, 12, 4, 10]), True: iter([700, 1, 2, 3, 4, 2])}
    stock, x = torch.nn.functional.scaled_dot_product_attention, torch.ones(1, 1, 2, 8)

    def step():
        attend = torch.nn.functional.scaled_dot_product_attention
        order.append(attend is not stock)
        clock.now += next(seconds[order[-1]])
        return attend(x, x, x)

    def slow_switch(model, way):
        clock.now += 1000
        return switched(model, way)

    monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    found = race.race(steps.Built(PLAIN_TORCH, CPU, None, step), slow_switch, Way.PATCH, 5)
    assert order == [False, True, True, False] * 3
    assert (found["ratios"], found["ratio"], found["quartiles"]) == ([2, 3, 4, 1, 5], 3, [2, 4])
    assert (found["stock"]["microseconds"], found["ours"]["microseconds"]) == (6e6, 2e6)


def test_each_pair_generates_over_lengths_that_no_earlier_pair_or_way_reached():
    built, lengths = steps.build(tiny("more-job-new-lengths"), CPU), []

    def step():
        tokens = built.step()
        lengths.append(tokens.shape[1])
        return tokens

    for way in (Way.PATCH, Way.NAME):
        race.race(built._replace(step=step), switched, way, 1)
    assert lengths[::2] == lengths[1::2]
    fixed = built.job.shape[1] + 16  # where the job with one length ends
    assert all(later - 16 > earlier for earlier, later in itertools.pairwise([fixed, *lengths[::2]]))


@pytest.mark.parametrize("name", ["job-bert-train", "job-llama-generate"])
def test_a_step_that_follows_a_switch_does_no_more_work_than_the_next(name):
    built, counts = steps.build(tiny(name), CPU), []

    def step():
        profile = cProfile.Profile()
        result = profile.runcall(built.step)
        counts.append(pstats.Stats(profile).total_calls)
        return result

    race.race(built._replace(step=step), switched, Way.ENABLE, 3)
    assert counts[5] == pytest.approx(counts[6], rel=0.02)  # our last two steps


def test_a_race_that_would_mislead_is_refused():
    built = steps.build(PLAIN_TORCH, CPU)
    with snugattn.patch_torch(), pytest.raises(race.InvalidRace, match=r"served 3 calls .* with stock PyTorch"):
        race.race(built, switched, Way.PATCH, 1)
    with pytest.raises(race.InvalidRace, match=r"served 0 calls .* with way 'patch'"):
        race.race(built, lambda model, way: nullcontext(), Way.PATCH, 1)
    with pytest.raises(race.InvalidRace, match="not finite"):
        race.race(built._replace(step=lambda: built.step() * math.nan), switched, Way.PATCH, 1)


def test_the_mean_is_geometric_and_covers_each_ways_main_jobs():
    jobs = [
        {"in_mean": True, "ways": {"patch": {"ratio": 0.5}, "name": {"ratio": 3}}},
        {"in_mean": True, "ways": {"patch": {"ratio": 8}}},
        {"in_mean": False, "ways": {"patch": {"ratio": 9}, "enable": {"ratio": 9}}},
    ]
    assert race.summary(jobs) == {
        "patch": {"mean": pytest.approx(2), "jobs": 2},
        "name": {"mean": pytest.approx(3), "jobs": 1},
    }
