"""Training under faults, and over several devices and processes. The truth is one unbroken run on one device."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest

import costmodel
from costmodel import CostModelError
from costmodel.features.analytic.columns import MODELLED_WITH_TYPICAL
from costmodel.formats.migrations import VERSION_1_COLUMNS
from costmodel.support import outputs
from costmodel.training import checkpoints, loop

DATA = Path(__file__).parents[1] / "data"
EARLIER = (DATA / "model-v1.safetensors").read_bytes()


@pytest.fixture(scope="module")
def data(measured, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resuming") / "set"
    costmodel.build_dataset(measured / "epyc-zen3", output=folder, sets="loop_block", tasks=measured / "tasks.pkl")
    return folder


@pytest.fixture(scope="module")
def unbroken(data, small_recipe):
    return costmodel.train(data, config=small_recipe)


@pytest.fixture
def steps(monkeypatch):
    """The steps taken. At number `steps.stop`, the user presses Ctrl-C, just after a checkpoint."""

    class Steps(list):
        stop = -1

    taken, real = Steps(), loop.take_step

    def step(*args):
        if len(taken) == taken.stop:
            raise KeyboardInterrupt
        taken.append(None)
        return real(*args)

    monkeypatch.setattr(loop, "take_step", step)
    monkeypatch.setattr(checkpoints.Checkpoints, "due", property(lambda _: len(taken) == taken.stop))
    return taken


def same(model, other, tolerance=0.0):
    for name, array in other.weights.items():
        if not name.endswith("output.bias"):  # a rank loss leaves it free, so it follows the rounding errors
            np.testing.assert_allclose(model.weights[name], array, atol=tolerance, rtol=0, err_msg=name)
    assert tolerance or model.info == other.info


@pytest.mark.parametrize("stop", [13, 40, 57])
def test_after_ctrl_c_training_goes_on_to_the_same_model(data, small_recipe, unbroken, steps, tmp_path, stop):
    (output := tmp_path / "model").write_bytes(EARLIER)
    steps.stop = stop
    with pytest.raises(KeyboardInterrupt):
        costmodel.train(data, output=output, config=small_recipe)
    assert output.read_bytes() == EARLIER
    steps.stop = -1
    costmodel.train(data, output=output, config=small_recipe)
    same(costmodel.load_model(output), costmodel.load_model(saved(unbroken, tmp_path)))
    assert len(steps) == 80 and not (tmp_path / "model.checkpoints").exists()


def saved(model, folder):
    model.save(folder / "unbroken")
    return folder / "unbroken"


def test_a_checkpoint_of_other_settings_is_kept_and_a_damaged_one_is_passed_over(
    data, small_recipe, unbroken, steps, tmp_path, caplog
):
    steps.stop = 5
    with pytest.raises(KeyboardInterrupt):
        costmodel.train(data, output=tmp_path / "model", config=small_recipe)
    steps.stop = -1
    costmodel.train(data, output=tmp_path / "model", config=small_recipe, seed=1)
    assert len(steps) == 5 + 80 and "other records or settings" in caplog.text
    for path in tmp_path.glob("model.checkpoints/*/*/**/d/*"):
        if path.is_file():
            path.write_bytes(b"?")
    same(costmodel.train(data, output=tmp_path / "model", config=small_recipe), unbroken)
    assert "is damaged" in caplog.text


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_is_taken_up(data, small_recipe, unbroken, steps, tmp_path, version):
    shutil.copytree(DATA / f"checkpoints-v{version}", tmp_path / "model.checkpoints")
    same(costmodel.train(data, output=tmp_path / "model", config=small_recipe), unbroken, 1e-3)
    assert len(steps) == 80 - 57


@pytest.mark.parametrize(
    ("version", "digest", "columns", "settings"),
    [
        (1, "11a9361c13ec0226", VERSION_1_COLUMNS, (500, 0.3, 0.5, 0)),
        (2, "a8a93819f357e960", MODELLED_WITH_TYPICAL, (700, 0.5, 0.25, 0.25)),
    ],
)
def test_a_run_under_an_earlier_default_recipe_goes_on_under_its_own_settings(
    measured, tmp_path, monkeypatch, version, digest, columns, settings
):
    (stored,) = (DATA / f"checkpoints-v{version}").iterdir()
    shutil.copytree(stored, tmp_path / "model.checkpoints" / digest)  # what that release called its run on these logs

    def stop(inputs, checkpoint):
        raise KeyboardInterrupt(inputs, checkpoint)

    monkeypatch.setattr(loop, "_Run", stop)
    with pytest.raises(KeyboardInterrupt) as stopped:
        costmodel.train(measured / "epyc-zen3", tasks=measured / "tasks.pkl", output=tmp_path / "model")
    inputs, checkpoint = stopped.value.args
    training = inputs.recipe.training
    assert checkpoint.state.step == 17 and inputs.design.features.columns == columns
    assert (training.min_steps, training.noise, training.huber_delta, training.noise_fade) == settings
    assert (training.loss, training.tasks, training.cost_shrinkage) == ("logistic", 16, 0)


def test_a_checkpoint_is_taken_up_only_by_the_same_optimiser(data, small_recipe, steps, tmp_path):
    def fit(rate):
        optimizer = optax.adam(optax.cosine_decay_schedule(rate, 100))
        return costmodel.fit(loaded, optimizer=optimizer, steps=4, config=small_recipe, output=tmp_path / "model")

    loaded, steps.stop = costmodel.load_dataset(data), 3
    with pytest.raises(KeyboardInterrupt):
        fit(1e-2)
    steps.stop = -1
    fit(2e-2)
    assert len(steps) == 3 + 8
    fit(1e-2)
    assert len(steps) == 3 + 8 + 5


def test_a_full_disk_stops_only_the_last_write(data, small_recipe, unbroken, full_disk, tmp_path, caplog, monkeypatch):
    (output := tmp_path / "model").write_bytes(EARLIER)
    due = iter([True])
    monkeypatch.setattr(checkpoints.Checkpoints, "due", property(lambda _: next(due, False)))
    with full_disk(500), pytest.raises(CostModelError, match="model: cannot write it"):
        costmodel.train(data, output=output, config=small_recipe)
    assert "cannot write a checkpoint" in caplog.text and output.read_bytes() == EARLIER
    same(costmodel.train(data, output=output, config=small_recipe), unbroken)


def test_a_second_run_on_one_output_is_refused(data, small_recipe, tmp_path):
    with outputs.claimed(tmp_path / "model.checkpoints"), pytest.raises(CostModelError, match="another run"):
        costmodel.train(data, output=tmp_path / "model", config=small_recipe)


def start(data, recipe, output, *options, devices=1):
    words = ["train", data, "-o", output, "--config", recipe, *options]
    return subprocess.Popen(
        [sys.executable, "-m", "costmodel", *map(str, words)],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def pair(data, recipe, output, port, *options, devices=1, seeds=(0, 0)):
    meeting = "--coordinator", f"127.0.0.1:{port}", "--processes", 2, *options
    return [
        start(data, recipe, output, *meeting, "--process-id", n, "--seed", seeds[n], devices=devices) for n in (0, 1)
    ]


def ended(processes):
    try:
        return [(*process.communicate(timeout=180), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_two_processes_of_two_devices_take_up_a_killed_run_and_end_as_one_would(
    data, small_recipe, unbroken, free_port, tmp_path
):
    first = start(data, small_recipe, output := tmp_path / "model", "--checkpoint-seconds", 0)
    while first.poll() is None and not any(tmp_path.glob("model.checkpoints/*/[3-9]")):
        with pytest.raises(subprocess.TimeoutExpired):
            first.wait(0.05)
    first.kill()
    assert ended([first])[0][2] == -signal.SIGKILL and not output.exists()
    leader, other = ended(pair(data, small_recipe, output, free_port(), "--checkpoint-seconds", 2, devices=2))
    assert (leader[2], other[2]) == (0, 0), leader[1] + other[1]
    assert "Going on from step" in leader[1] and "cannot write" not in leader[1]
    assert "Wrote" in leader[0] and "Wrote" not in other[0]
    same(costmodel.load_model(output), unbroken, 1e-3)


def test_processes_that_disagree_both_say_so(data, small_recipe, free_port, tmp_path):
    for _, errors, status in ended(pair(data, small_recipe, tmp_path / "model", free_port(), seeds=(0, 1))):
        assert (status, "Process 1 has other records" in errors) == (2, True), errors
