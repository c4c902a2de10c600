"""The shortcuts in featurising logs: grouping lines unparsed, starting workers early, and optimising only what pays."""

import json
import sys

import numpy as np
import pytest

import costmodel as cm
from costmodel.datasets.logs import featurizing, grouping, pieces
from costmodel.datasets.logs.lowering import Needs, Piece, Run, lower_piece
from costmodel.features.sets import Features
from costmodel.formats.catalog import Definitions
from costmodel.hardware.origin import Origin
from costmodel.support import workers


def sampled_lines(graph):
    return [cm.Record.of(each, [n + 1.0]).to_json() for n, each in enumerate(cm.sample_schedules(graph, "llvm", 40))]


def lowered(lines):
    return lower_piece(Piece("log", needs=Needs(sketches=True), run=Run([*enumerate(lines, 1)])), Definitions())


def by_line(piece):
    """Each line's time, steps, knobs and tables."""
    found = {line: [time] for line, time in zip(piece.line, piece.time)}
    for positions, steps, knobs in piece.sketches:
        for position, row in zip(positions, knobs.tolist(), strict=True):
            found[piece.line[position]] += [steps, row]
    for positions, tables in piece.families:
        for position, cells in zip(positions, tables.values[tables.cells].T.tolist(), strict=True):
            found[piece.line[position]].append(cells)
    return found


@pytest.mark.parametrize("graph", [cm.workload("softmax", 16, 64), cm.workload("matmul", 16, 16, 16)])
def test_grouped_lines_give_what_parsing_each_does(graph, monkeypatch):
    lines = sampled_lines(graph)
    grouped = lowered(lines)
    monkeypatch.setattr(grouping, "knobs_of", lambda _: None)
    assert not grouped.problems
    assert by_line(grouped) == by_line(lowered(lines))


def test_a_wrong_extent_costs_only_its_own_line():
    lines = sampled_lines(cm.workload("matmul", 16, 16, 16))
    record = json.loads(lines[6])
    next(step for step in record["i"][1][1] if step[0] == "SP")[3] = 17
    piece = lowered([*lines, json.dumps(record)])
    assert [(problem.line, "disagree" in problem.text) for problem in piece.problems] == [(41, True)]
    assert sorted(np.take(piece.line, np.concatenate([each.positions for each in piece.families]))) == [*range(1, 41)]


@pytest.mark.parametrize(
    ("sizes", "expected"), [([39], [False]), ([10] * 4, [True] * 4), ([1, 39, 1], [False, True, True])]
)
def test_xla_optimises_once_the_job_is_expected_to_be_large(sizes, expected, monkeypatch):
    found = []

    def one_blank_store(features, buckets, machine, families, given, optimised):
        found.append(optimised)
        mask = np.ones((sum(family.size for family in families), 1), bool)
        return np.zeros((*mask.shape, len(features.names)), np.float32), mask, mask[:, 0]

    monkeypatch.setattr(featurizing, "_RECORDS_WORTH_OPTIMISING", 40)
    monkeypatch.setattr(featurizing.extract, "rows_of_families", one_blank_store)
    record = cm.Record.of(cm.Sketch(cm.workload("matmul", 8, 8, 8)).schedule())
    featurizer = featurizing.Featurizer(Features(), Definitions(), logs=len(sizes))
    for size in sizes:
        featurizer.of_records("log", [record] * size, Origin("", None))
    assert found == expected


def test_workers_start_early_only_for_large_logs_and_serve_only_the_same_import_path(tmp_path, monkeypatch):
    pools = []

    class IdlePool:
        def __init__(self, size):
            pools.append(self)

        def start(self, *_):
            pass

    monkeypatch.setattr(workers, "LocalPool", IdlePool)
    monkeypatch.setattr(workers, "_standing_by", {})
    monkeypatch.setattr(pieces, "usable_cores", lambda: 2)
    (tmp_path / "table.csv").write_bytes(bytes(2_000_000))
    (tmp_path / "small.json").write_bytes(bytes(1000))
    pieces.start_workers_early([tmp_path, tmp_path / "table.csv", tmp_path / "missing.json"])
    assert not pools

    (tmp_path / "large.json.xz").write_bytes(bytes(100_000))
    pieces.start_workers_early([tmp_path])
    (early,) = pools
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", ["elsewhere", *sys.path])
        assert workers.pool_of(2) is not early
    assert workers.pool_of(2) is early
    assert workers.pool_of(2) is not early
