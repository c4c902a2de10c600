import itertools
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
import scipy.stats

from costmodel import CostModelError, load_hardware
from costmodel.datasets.dataset import Dataset
from costmodel.datasets.tasks import TaskId
from costmodel.features.sets import Features
from costmodel.model.networks.architecture import Architecture
from costmodel.support import config
from costmodel.training import metrics
from costmodel.training.loop import trained
from costmodel.training.losses import LOSSES
from costmodel.training.recipe import SHIPPED_LOSSES, TIME_LOSS, Recipe, Training, load_recipe

FEATURES = Features(sets=("loop_block",))


def synthetic(seed=0, tasks=10, records=40):
    """Times follow two columns of the rows, times a large factor for each task that no feature shows."""
    random = np.random.default_rng(seed)
    matrices = [random.normal(size=(random.integers(1, 4), 42)) * (np.arange(42) < 4) for _ in range(tasks * records)]
    times = np.array([np.exp((rows[:, 0] - rows[:, 1]).sum()) for rows in matrices]) * np.repeat(
        100.0 ** np.arange(tasks), records
    )
    ids = [TaskId(f"task {n // 2}", "llvm", f"machine {n % 2}") for n in range(tasks) for _ in range(records)]
    return Dataset.of(FEATURES, matrices, times, ids)


def recipe(members=1, **settings):
    network = Architecture(width=16, members=members)
    return Recipe(
        features=FEATURES,
        network=network,
        training=Training(**{"tasks": 4, "min_steps": 150, "learning_rate": 0.01, **settings}),
    )


def pairwise(model, data):
    return metrics.summarise(data, metrics.member_scores(model, data).mean(1))["pairwise"]


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_learns_to_rank_unseen_tasks(loss):
    assert pairwise(trained(synthetic(), recipe(loss=loss)), synthetic(1)) > 0.9


def test_the_logistic_loss_equals_its_formula_and_ignores_masked_records():
    scores, times = np.float32([[0.3, -1, 2, 9]]), np.float32([[0, 0.1, 1, -5]])
    pairs = [
        min(1, (times[0, b] - times[0, a]) / 0.2) * np.logaddexp(0, scores[0, b] - scores[0, a])
        for a, b in ((0, 1), (0, 2), (1, 2))
    ]
    assert LOSSES["logistic"](scores, np.exp(-times), where=np.array([[True, True, True, False]])) == pytest.approx(
        np.mean(pairs), rel=1e-5
    )


def test_the_top_heavy_loss_equals_its_formula_and_ignores_masked_records():
    scores, times = np.float32([[0.3, -1, 2, 9]]), np.float32([[0, 0.1, 1, -5]])
    pairs = ((0, 1), (0, 2), (1, 2))
    weights = [min(1, (times[0, b] - times[0, a]) / 0.2) * (0.1 + np.exp(-times[0, a])) for a, b in pairs]
    terms = [np.logaddexp(0, scores[0, b] - scores[0, a]) for a, b in pairs]
    loss = partial(LOSSES["top_heavy"], scores, np.exp(-times))
    assert loss(where=np.array([[True, True, True, False]])) == pytest.approx(np.average(terms, weights=weights), 1e-5)
    assert loss(where=np.array([[True, False, False, False]])) == 0


def test_lambdarank_has_the_value_and_the_gradient_of_tensets_and_tlps_loss():
    random = np.random.default_rng(0)
    scores, labels = random.normal(size=12), random.uniform(0.05, 0.9, size=12)
    discounts = 1 / np.log2(2 + np.argsort(np.argsort(-scores)))
    gains = 2**labels - 1
    gains /= (np.sort(gains)[::-1] / np.log2(2 + np.arange(12))).sum()
    value, gradient = 0.0, np.zeros(14)
    for fast, slow in itertools.permutations(range(12), 2):
        if labels[fast] > labels[slow]:
            weight = abs(discounts[fast] - discounts[slow]) * (gains[fast] - gains[slow]) / np.log(2)
            value += weight * np.logaddexp(0, scores[slow] - scores[fast])
            gradient[[fast, slow]] += np.array([-1, 1]) * weight / (1 + np.exp(scores[fast] - scores[slow]))
    padded_scores, padded_labels = np.float32([[*scores, 9, -9]]), np.float32([[*labels, 1, 0.5]])
    for name in ("tenset", "tlp"):
        loss = jax.value_and_grad(LOSSES[load_recipe(name).training.loss])
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            found, found_gradient = loss(padded_scores, padded_labels, where=np.arange(14)[None] < 12)
        assert found == pytest.approx(value, rel=1e-4)
        np.testing.assert_allclose(found_gradient[0], gradient, atol=1e-6)


def test_recipes_name_every_shipped_loss():
    assert set(SHIPPED_LOSSES) == {*LOSSES, TIME_LOSS}


def test_the_same_seed_gives_the_same_model_and_another_seed_another():
    first, again, other = (
        trained(synthetic(), recipe(min_steps=20), seed).weights["output.kernel"] for seed in (3, 3, 4)
    )
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)


def test_training_stops_early_once_validation_gets_worse():
    data = synthetic()
    mask = data.held_out("task", 0.2, seed=0)
    data.records["time"][mask] = 1 / data.records["time"][mask]
    (curve,) = trained(data, recipe(validation=0.2, checks=50, patience=2)).info["curves"]
    assert curve[-1]["step"] < 75


def test_fine_tuning_starts_from_the_model_and_refuses_other_features():
    start, few = trained(synthetic(), recipe()), synthetic(2, tasks=1, records=4)
    brief = recipe(min_steps=2)
    assert pairwise(trained(few, brief, init=start), synthetic(1)) > 0.9 > pairwise(trained(few, brief), synthetic(1))
    with pytest.raises(CostModelError, match="trained on the feature set loop_block"):
        trained(replace(few, features=Features()), brief, init=start)


def test_an_ensembles_members_differ():
    scores = metrics.member_scores(trained(synthetic(), recipe(members=2, min_steps=20)), synthetic(1))
    assert scores.shape == (400, 2)
    assert np.std(scores[:, 0] - scores[:, 1]) > 0.01


def test_splits_hold_out_whole_workloads_whole_machines_or_a_share_of_each_task():
    data = synthetic()

    def sides(mask, name):
        return [{getattr(data.tasks[task], name) for task in data.records["task"][side]} for side in (mask, ~mask)]

    for split, name in (("task", "key"), ("machine", "machine")):
        held, kept = sides(data.held_out(split, 0.2, 0), name)
        assert len(held) == 1
        assert not held & kept
    assert not (data.held_out("task", 0.2, 0, fold=0) & data.held_out("task", 0.2, 0, fold=1)).any()
    assert set(np.bincount(data.records["task"][data.held_out("within-task", 0.25, 0)])) == {10}


def test_metrics_equal_brute_force_and_scipy_with_ties_and_missing_scores():
    random = np.random.default_rng(0)
    scores, times = random.integers(0, 8, 30).astype(float), random.integers(1, 12, 30).astype(float)
    scores[3] = np.nan
    found, known = metrics.task_metrics(scores, times), np.nan_to_num(scores, nan=-1)
    pairs = [
        (np.sign(known[a] - known[b]) + 1) / 2 for a, b in itertools.product(range(30), repeat=2) if times[a] < times[b]
    ]
    order = sorted(range(30), key=lambda n: (-known[n], -times[n]))
    assert found["pairwise"] == pytest.approx(np.mean(pairs))
    assert found["kendall_tau"] == pytest.approx(scipy.stats.kendalltau(known, -times).statistic)
    assert found["top5"] == times.min() / times[order[:5]].min()
    assert metrics.task_metrics(np.arange(20.0), np.r_[20:2:-1, 1, 50.0])["recall@5"] == 0.8


def test_the_network_score_weights_each_tasks_best_pick():
    tasks = [(3, np.array([1.0, 0]), np.array([2.0, 1])), (1, np.array([1.0, 0]), np.array([5.0, 9]))]
    assert (metrics.network_score(tasks, 1), metrics.network_score(tasks, 2)) == ((3 + 5) / (6 + 5), 1)


def test_a_failed_record_that_is_picked_counts_against_the_network_score():
    data = Dataset.of(FEATURES, [np.ones((1, 42))] * 4, [np.nan, np.nan, 2.0, 1.0], [TaskId("a", "llvm", "")] * 4)
    data.records["error"][1] = 4  # the first was never measured
    (task,) = metrics.tried_tasks(data, np.array([3.0, 2, 1, 0]))
    scores = [metrics.network_score([(1, task.scores, task.times)], k) for k in (1, 2, 3)]
    assert scores == pytest.approx([1e-5, 0.5, 1])


def test_tasks_with_one_record_or_equal_times_add_no_pairs_and_are_skipped():
    data = synthetic(tasks=3)
    data.records["time"][:40], data.records["time"][41:80] = 1.0, np.nan
    summary = metrics.summarise(data, np.arange(120.0))
    assert (summary["tasks"], len(summary["skipped"])) == (1, 2)
    assert trained(data, recipe(min_steps=2)).info["tasks"] == 1
    with pytest.raises(CostModelError, match="Nothing to learn"):
        trained(data.select(np.arange(80)), recipe())


def test_every_shipped_config_loads():
    assert {load_recipe(name).name for name in config.shipped("recipes")} >= {"default", "fast", "tenset"}
    assert {load_hardware(name).name for name in config.shipped("hardware")} >= {"epyc-zen3", "v100", "k80", "mi50"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "holds no settings"),
        ('version = "1"', "not a whole number"),
        ("version = 1\n[network]\nwidht = 3\n", r"toml:3: unknown key 'widht'. Did you mean 'width'"),
        ("[training]\n\nlearning_rate = -1\n", "toml:3: .*learning_rate"),
        ('[features]\nsets = ["ansr"]\n', "Did you mean 'ansor'"),
        ("version = 2\n", "Upgrade"),
        ("[network\n", "line 1"),
    ],
)
def test_a_mistake_in_a_recipe_names_its_place(tmp_path, text, message):
    (path := tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(CostModelError, match=message):
        load_recipe(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_version_1_recipe_loads_however_windows_saved_it(tmp_path, encoding):
    (path := tmp_path / "mine.toml").write_bytes("version = 1\r\n[network]\r\nwidth = 7\r\n".encode(encoding))
    assert load_recipe(path).network.width == 7
