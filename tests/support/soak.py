"""Other ways to make a call that `Site.check` then holds to the rule."""

import functools

import torch

import snugattn

from .sites import Site


@functools.cache
def side_stream(number):
    """Few, since cuBLAS keeps 32 MiB for each stream in each thread."""
    return torch.cuda.Stream()


class Concurrent(Site):
    """It does not count calls, which other threads make too."""

    def attention(self, *inputs, **options):
        try:
            return snugattn.attention(*inputs, backend=self.backend, **options)
        except snugattn.Unsupported:
            return snugattn.attention(*inputs, **options)


class Replayed(Site):
    """Its results are those of a CUDA graph's second replay."""

    def run(self, *inputs, **options):
        graph, stream = torch.cuda.CUDAGraph(), side_stream(0)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.random.fork_rng([inputs[0].device]), torch.cuda.stream(stream):
            super().run(*inputs, **options)
            graph.capture_begin()
            try:
                results = super().run(*inputs, **options)
            finally:
                graph.capture_end()
            graph.replay()
        stream.synchronize()
        for result in results.values():
            result.fill_(torch.nan)
        graph.replay()
        return {name: result.clone() for name, result in results.items()}


def on_a_busy_stream(site, inputs, options, number=0):
    """The inputs get their values late, so a kernel on any other stream would read NaN."""
    with torch.device(site.device):
        if site.device == "cpu":
            site.check(*inputs, **options)
            return
        stream = side_stream(number)
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            query = inputs[0].new_empty_strided(inputs[0].shape, inputs[0].stride()).fill_(torch.nan)
            torch.cuda._sleep(2_000_000)
            site.check(query.copy_(inputs[0]), *inputs[1:], **options)
        stream.synchronize()
