"""What FlexAttention's habits would cost if the recordings took them literally."""

import torch
from torch.nn.attention import flex_attention as flex

from snugattn._core.functions import recording
from snugattn._front.flex import call

from support.flex_calls import causal, listing, operands


def options_of(score_mod=None, mask_mod=causal, outer=(1, 1)):
    mask = listing(torch.ones(*outer, 3, 4), (16, 16), (40, 56), mask_mod)
    return call.prepare(*operands(), score_mod, mask, as_compiled=True).passes[0][1]


def test_a_mask_depends_only_on_the_indices_that_it_uses():
    def read(**given):
        return [recording.reads(options_of(**given).rule, index) for index in (recording.BATCH, recording.HEAD)]

    assert read(mask_mod=flex.and_masks(causal, flex.or_masks(causal))) == [False, False]
    assert read(mask_mod=lambda b, h, q, k: q >= k + b) == [True, False]
    assert read(outer=(1, 4)) == [False, True]


def test_functions_that_do_nothing_are_dropped():
    options = options_of(lambda score, *indices: score, flex.noop_mask)
    assert (options.score, options.rule, options.blocks) == ("", "", (16,))
