"""A researcher's own feature sets, networks, losses and optimisers, in Python."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rax
from flax import nnx

import costmodel as cm
from costmodel import CostModelError

DATA = Path(__file__).parents[1] / "data"
GRAPH = cm.workload("matmul", n=64, m=64, k=64)


def lanes(nests, machine):
    vector = jnp.where(nests.is_kind("vectorize"), jnp.log2(nests.extent), 0.0).sum(0)
    return jnp.stack([jnp.log2(nests.extent).sum(0), vector - jnp.log2(machine["vector_bytes"])])


LANES = cm.FeatureSet("lanes", ["trips", "lanes"], lanes)


class Ordered(nnx.Module):
    """It reads the stores' order, and has dropout and an integer array."""

    def __init__(self, columns, rngs, width=8):
        self.hidden, self.output = nnx.Linear(len(columns), width, rngs=rngs), nnx.Linear(width, 1, rngs=rngs)
        self.dropout, self.order = nnx.Dropout(0.1, rngs=rngs), nnx.Variable(jnp.arange(len(columns))[::-1])

    def __call__(self, rows, mask):
        parts = self.output(self.dropout(jnp.tanh(self.hidden(rows[:, self.order[...]]))))[:, 0]
        return jnp.where(mask, parts * (1.0 + jnp.arange(len(mask), dtype=float)), 0.0).sum()


@pytest.fixture(scope="module")
def data(measured):
    return cm.load_dataset(measured / "epyc-zen3", tasks=measured / "tasks.pkl", features=["loop_block", LANES])


@pytest.fixture(scope="module")
def model(data):
    network = functools.partial(Ordered, width=12)
    return cm.fit(data, network=network, loss=rax.pairwise_logistic_loss, optimizer=optax.adamw(1e-2), steps=150)


def test_own_parts_learn_and_score_schedules_as_they_do_records(data, model, measured):
    assert cm.evaluate(model, data)["pairwise"] > 0.75
    rows = [row for row in cm.rank(model, data) if row["score"] is not None][::6]
    schedules = [cm.read_schedule(row["file"], row["line"], measured / "tasks.pkl") for row in rows]
    expected = [row["score"] for row in rows]
    np.testing.assert_allclose(model.predict_schedules(schedules), expected, atol=1e-4)
    np.testing.assert_allclose(model.score(schedules[0].sketch, schedules[0].knobs), expected[0], atol=1e-4)


def test_the_gradient_passes_through_both_parts_and_the_search_climbs(data):
    alone = cm.fit(cm.load_dataset(data, features=LANES), network=Ordered, steps=5)
    sketch = cm.Sketch(GRAPH)
    sketch.vectorize(sketch.split(sketch.loops("matmul")[1], None)[1])
    slope = jax.grad(lambda knobs: alone.score(sketch, knobs))(jnp.array([5.5]))[0]
    assert abs(slope) > 1e-3
    assert slope == pytest.approx(float(alone.score(sketch, [5.55]) - alone.score(sketch, [5.45])) / 0.1, rel=0.02)
    best = cm.find_schedules(sketch, alone, "epyc-zen3", evaluations=64)[0]
    assert best.score == pytest.approx(alone.predict(sketch, 2 ** np.arange(7)[:, None]).max(), abs=1e-4)


def test_a_model_is_a_pytree_that_optax_can_update(model, tmp_path):
    sketch = cm.Sketch(GRAPH)
    value_and_grad = jax.jit(jax.value_and_grad(lambda model: model.score(sketch, [])))
    before, gradient = value_and_grad(model)
    assert isinstance(model.state, nnx.State) and not gradient.state["mean"][...].any()
    moved = optax.apply_updates(model, jax.tree.map(lambda slope: 1e-4 * slope, gradient))
    gain = value_and_grad(moved)[0] - before
    assert gain == pytest.approx(1e-4 * sum(float((slope**2).sum()) for slope in jax.tree.leaves(gradient)), rel=0.05)
    moved.save(tmp_path / "moved")
    assert cm.load_model(tmp_path / "moved").score(sketch, []) == pytest.approx(float(before + gain), abs=1e-5)


def test_a_redefined_feature_set_is_not_served_from_a_cache():
    def value(factor):
        scaled = cm.FeatureSet("scaled", ["x"], lambda nests, _: factor * nests.extent[:1] ** 0)
        return cm.extract_features(cm.Sketch(GRAPH), [], scaled)[0][0, 0]

    assert (value(2.0), value(3.0)) == (2, 3)


def test_a_data_set_on_disk_gives_the_same_batches_and_notices_edited_code(data, measured, tmp_path):
    def build(own):
        logs, tasks = measured / "epyc-zen3", measured / "tasks.pkl"
        return cm.build_dataset(logs, output=tmp_path / "set", sets=["loop_block", own], tasks=tasks)["featurised"]

    assert (build(LANES), build(LANES)) == (1, 0)
    stored = cm.load_dataset(tmp_path / "set")
    for ours, theirs in zip(
        *(each.batches(tasks=3, records=30, seed=5, steps=2) for each in (data, stored)), strict=True
    ):
        assert ours.rows.shape[:2] == ours.labels.shape == (3, 30) and ours.rows.shape[3] == len(data.columns)
        assert ours.where.sum(1).max() <= 24 and (np.where(ours.where, ours.labels, 0).max(1) == 1).all()
        jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    edited = cm.FeatureSet("lanes", ["trips", "lanes"], lambda nests, machine: 2 * lanes(nests, machine))
    with pytest.raises(CostModelError, match="other code"):
        cm.load_dataset(tmp_path / "set", features=edited)


def test_splits_share_no_task_and_lose_no_record(data):
    first, second = data.split(by="task", share=0.3, seed=1)
    assert (len(first.present), len(second.present), len(first) + len(second)) == (3, 1, len(data))
    assert not set(first.present) & set(second.present)
    for options, message in [
        ({"by": "machine"}, "a folder of logs for each machine"),
        ({"by": "network"}, "task.pkl"),
        ({"by": "tasks"}, "Did you mean 'task'"),
        ({"share": 30}, "between 0 and 1"),
    ]:
        with pytest.raises(CostModelError, match=message):
            data.split(**options)


def test_anyones_scores_are_judged(data, model):
    assert cm.evaluate(-data.times, data)["pairwise"] == 1 - cm.evaluate(data.times, data)["pairwise"] == 1
    assert cm.evaluate([row["score"] for row in cm.rank(model, data)], data) == cm.evaluate(model, data)
    with pytest.raises(CostModelError, match=rf"shape \(3,\), and there are {len(data)} records"):
        cm.evaluate([1, 2, 3], data)


def test_train_is_load_dataset_then_fit(measured, small_recipe):
    logs, tasks = measured / "epyc-zen3", measured / "tasks.pkl"
    whole = cm.train(logs, tasks=tasks, config=small_recipe, seed=2)
    halves = cm.fit(cm.load_dataset(logs, tasks=tasks, features="loop_block"), config=small_recipe, seed=2)
    jax.tree.map(np.testing.assert_array_equal, whole.weights, halves.weights)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda nests, _: nests.extent.sum(0), r"'bad' returns the shape \(\d+, \d+\).*\[column, store, batch\]"),
        (
            lambda nests, _: jnp.log(1 - nests.extent.sum(0))[None],
            r"log.json:\d+: the feature set 'bad' gives nan.*'x'",
        ),
        (lambda nests, _: nests.extents, r"test_research.py:\d+: The feature set 'bad' raised AttributeError"),
    ],
)
def test_a_faulty_feature_set_is_named(measured, function, message):
    with pytest.raises(CostModelError, match=message):
        cm.load_dataset(
            measured / "epyc-zen3", tasks=measured / "tasks.pkl", features=cm.FeatureSet("bad", ["x"], function)
        )


def network_of(function):
    class Faulty(nnx.Module):
        def __init__(self, columns, rngs):
            self.weight = nnx.Param(jnp.zeros(()))

        def __call__(self, rows, mask):
            return function(self.weight[...], rows)

    return Faulty


def rooted(scores, labels, *, where):
    return jnp.sqrt(0 * scores).sum()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"network": network_of(lambda w, rows: w * rows[:, 0])}, r"network 'Faulty' returns the shape \(\d+,\)"),
        ({"network": network_of(lambda w, rows: jnp.log(w - 1))}, "network 'Faulty' gives .* NaN .* step 1"),
        (
            {"network": network_of(lambda w, rows: jnp.sqrt(w) * rows.sum())},
            "network 'Faulty' has a gradient .* step 1",
        ),
        ({"loss": lambda scores, labels, where: scores}, "loss .* returns the shape"),
        ({"loss": rooted}, "loss 'rooted' gives .* NaN .* step 1"),
        ({"loss": lambda scores, labels: 0.0}, "loss .* unexpected keyword argument 'where'"),
        ({"optimizer": optax.scale(np.nan)}, "optimizer gives .* NaN .* step 1"),
        ({"optimizer": optax.adam}, "not one of Optax's"),
        ({"network": Ordered(["a"], nnx.Rngs(0))}, "Give the class itself"),
    ],
)
def test_a_faulty_part_is_named_in_the_first_step(data, parts, message):
    with pytest.raises(CostModelError, match=message):
        cm.fit(data, **{"network": network_of(lambda w, rows: w * rows.sum()), **parts}, steps=10**6)


def test_a_network_that_ignores_its_mask_gets_a_warning(data, caplog):
    cm.fit(data, network=network_of(lambda w, rows: (w + 1) * rows.mean()), steps=1)
    assert "more padding" in caplog.text


def test_a_nan_outside_the_training_data_is_named(data):
    fragile = cm.FeatureSet("fragile", ["x"], lambda nests, _: jnp.sqrt(1e12 - nests.extent.prod(0))[None])
    log, tasks = data.files[0], data.task_files
    model = cm.fit(cm.load_dataset(log, tasks=tasks, features=fragile), steps=1, config="fast")
    with pytest.raises(CostModelError, match=r"NaN\. They come from the feature set 'fragile'"):
        model.predict_schedules([cm.Sketch(cm.workload("matmul", n=2**14, m=2**14, k=2**14)).schedule()])
