"""Random calls on a KV cache. `--soak` adds one for every five of its own."""

import random

import torch

from support.draws import Draws
from support.kv_caches import check_a_random_call

EACH = 40


def pytest_generate_tests(metafunc):
    calls = metafunc.config.getoption("--soak") // 5
    metafunc.parametrize(("number", "calls"), [(number, EACH) for number in range(calls // EACH)] or [(0, 4)])


def test_a_kind_of_cached_call(request, number, calls):
    on_gpu = torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):
        for index in range(calls):
            draws = Draws(random.Random(number), random.Random(f"{number} {index}"))
            check_a_random_call("triton" if on_gpu and number % 5 else "tiled", draws, 1500 if on_gpu else 300)
    request.node.user_properties.append(("soak", {"calls on a cache": calls}))
