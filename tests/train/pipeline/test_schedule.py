"""A pipeline's timetable, checked by walking through it."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from fp8jax_train.errors import UserError
from fp8jax_train.pipeline.schedule import Schedule, Task
from tests.train import small


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.integers(2, 5), st.integers(1, 3), st.integers(0, 9), st.integers(-1, 7), st.floats(0, 3))
def test_each_microbatch_passes_every_layer_and_comes_back_to_its_own_activations(
    stages, interleave, more, extra, head
):
    layers, microbatches = stages * interleave + extra, stages + more
    schedule = Schedule(stages=stages, interleave=interleave, microbatches=microbatches, layers=layers, head=head)
    xs, dxs, of_loss, stash, done = [None] * stages, [None] * stages, None, {}, []
    for tick in range(schedule.tasks[0].layers.shape[1]):
        xs, dxs = xs[-1:] + xs[:-1], dxs[1:] + dxs[:1]
        for stage in range(stages):
            ahead, back = (Task(*(field[stage, tick] for field in task)) for task in schedule.tasks)
            dxs[stage] = of_loss if back.is_last else dxs[stage]
            xs[stage] = (ahead.microbatch, 0) if ahead.is_first else xs[stage]
            for index in range(ahead.layers):
                assert xs[stage] == (ahead.microbatch, schedule.held[stage, ahead.first + index])
                assert stash.setdefault((stage, ahead.stash + index), xs[stage]) is xs[stage]
                xs[stage] = ahead.microbatch, xs[stage][1] + 1
            for index in reversed(range(back.layers)):
                assert dxs[stage] == (back.microbatch, schedule.held[stage, back.first + index] + 1)
                dxs[stage] = back.microbatch, dxs[stage][1] - 1
                assert stash.pop((stage, back.stash + index)) == dxs[stage]
            of_loss = xs[stage] if ahead.is_last else of_loss
            done += [dxs[stage]] if back.is_first else []
    assert (done, stash) == ([(index, 0) for index in range(microbatches)], {})
    assert schedule.stashed_layers <= stages * (interleave + 1) * max(map(len, schedule.chunks))


def test_interleaving_shrinks_the_bubble():
    bubbles = [Schedule(stages=4, interleave=v, microbatches=16, layers=32, head=0).bubble for v in (1, 4)]
    np.testing.assert_allclose(bubbles, [3 / (16 + 3), 3 / (4 * 16 + 3)])  # as in arXiv 2104.04473


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ("mesh.pipeline=8 optim.microbatches=8", "Use mesh.pipeline=4"),
        ("mesh.pipeline=2 mesh.interleave=5 optim.microbatches=2", "Use mesh.interleave=4"),
        ("mesh.pipeline=4 optim.microbatches=2", "Use optim.microbatches=4"),
        ("mesh.interleave=2", "Set mesh.pipeline"),
    ],
)
def test_a_pipeline_that_cannot_run_is_refused_with_the_nearest_that_can(keys, fix):
    with pytest.raises(UserError, match=fix):
        small.config("model.layers=6", *keys.split())
