import pytest

from fbn_benchmarks.latency import training_latency
from fbn_benchmarks.latency.race import Row, run_row
from fbn_training.recipe import Recipe

SMALL = Recipe(size=8, width=8, batch_size=64, epochs=1000)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("race", [training_latency.step_race, training_latency.epoch_race])
def test_ours_and_each_peer_run(race, device):
    result = run_row(Row("training", lambda: race(SMALL, 64, device)), seconds=0.01)
    assert result.not_run is None
    assert len(result.timings) >= 2 and all(timing.runs for timing in result.timings)
