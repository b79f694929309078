"""The forms in which torch can run a hand-written loss, and a race of ours against all of them."""

import ctypes

import torch
from torch.nn.functional import cross_entropy, linear_cross_entropy

from .measure import RACE_SECONDS, assert_agree, median_seconds, peak_mib_of
from .report import ms

OURS, EAGER, COMPILED = "ours", "eager", "compiled"
CHUNKED = (64, 256, 1024)  # as forms: `linear_cross_entropy` with so many rows in a chunk
WHOLE_MATRIX = (EAGER, COMPILED)
ALL_FORMS = (*WHOLE_MATRIX, *CHUNKED)
COLUMNS = "Ours", "Eager", "Compiled", "Chunked", "Best peer's time over ours", "Our peak", "Its peak"


def in_form(form, ours, by_hand):
    return ours if form == OURS else torch.compile(by_hand) if form == COMPILED else by_hand


def softmax_loss(form, queries, candidates, targets):
    if form not in CHUNKED:
        return cross_entropy(queries @ candidates.T, targets)
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=form, chunking_method=None)
    return linear_cross_entropy(queries, candidates, targets, options=options)


def race_forms(build, forms):
    """The cells of COLUMNS. `build(form)` returns a step. Every peer must agree with ours first."""
    steps = {form: build(form) for form in (OURS, *forms)}
    ours, *peers = (step() for step in steps.values())
    for peer in peers:
        assert_agree(ours, peer)
    rounds = max(7, min(1000, int(RACE_SECONDS / sum(median_seconds(steps.values(), 1)))))
    seconds = dict(zip(steps, median_seconds(steps.values(), rounds), strict=True))
    best = min(forms, key=seconds.get)
    chunked = [seconds[form] for form in CHUNKED if form in forms]
    times = [*(ms(seconds[form]) for form in (OURS, *WHOLE_MATRIX)), ms(min(chunked)) if chunked else ""]
    return *times, f"{seconds[best] / seconds[OURS]:.2f}x", *(warm_peak(steps[form]) for form in (OURS, best))


def warm_peak(step):
    """Of a step that has run before, so that compiling does not count."""
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # or it would reuse memory that is still resident
    return f"{peak_mib_of(step):,.0f} MiB"
