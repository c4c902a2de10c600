import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import costmodel as cm
from costmodel import CostModelError

WORKLOADS = Path(__file__).parents[1] / "data" / "workloads.py"


@pytest.fixture(scope="module")
def log(measured):
    return measured / "epyc-zen3" / "log.json"


@pytest.fixture(scope="module")
def tasks(measured):
    return measured / "tasks.pkl"


@pytest.fixture(scope="module")
def model(command, log, tasks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "brief.toml").write_text("[network]\nwidth = 16\n[training]\nmin_steps = 60\nlearning_rate = 0.01\n")
    done = command("train", log, "--tasks", tasks, "-o", folder / "model", "--config", folder / "brief.toml", "--json")
    assert json.loads(done.stdout)["tasks"] == 4
    return folder / "model"


def test_help_does_not_import_jax():
    code = "import sys, costmodel.cli as c; c.app(['--help'], standalone_mode=False); exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_features_come_in_input_order_and_a_broken_line_is_named_and_skipped(command, log, tasks, tmp_path):
    lines = log.read_text().splitlines()
    (path := tmp_path / "log.json").write_text("\n".join([lines[30], "{broken", lines[0], lines[31][:99]]))
    done = command("features", path, "--tasks", tasks, "-o", tmp_path / "out.npz")
    assert re.findall(r"log.json:(\d)", done.stderr) == ["2", "4"]
    with np.load(tmp_path / "out.npz") as arrays:
        assert arrays["features"].shape == (*arrays["mask"].shape, len(arrays["names"]))
        assert (arrays["line"].tolist(), arrays["task"].tolist(), arrays["file"].tolist()) == (
            [1, 3],
            [0, 1],
            [str(path)] * 2,
        )
        np.testing.assert_allclose(arrays["time"], [np.mean(json.loads(lines[n])["r"][0]) for n in (30, 0)])
    assert (
        "log.json:2"
        in command("features", path, "--tasks", tasks, "-o", tmp_path / "out.npz", "--strict", status=2).stderr
    )


def test_rank_and_eval_agree_and_the_model_has_learned(command, model, log, tasks):
    rows = list(map(json.loads, command("rank", model, log, "--tasks", tasks, "--json").stdout.splitlines()))
    result = json.loads(command("eval", model, log, "--tasks", tasks, "--network", tasks, "--json").stdout)
    times = {record.line: record.time for record in cm.read_log(log)}
    picks = [row for row in rows if row["rank"] == 1]
    best = [np.nanmin([times[row["line"]] for row in rows if row["task"] == pick["task"]]) for pick in picks]
    assert result["top1"] == pytest.approx(np.mean([least / times[pick["line"]] for least, pick in zip(best, picks)]))
    assert result["network"]["top1"] == pytest.approx(sum(best) / sum(times[pick["line"]] for pick in picks))
    assert result["pairwise"] > 0.8


def test_rank_never_reads_the_times(model, log, tasks, tmp_path):
    (blank := tmp_path / "blank.json").write_text(re.sub(r'"r": \[\[.*?\], \d', '"r": [[0], 0', log.read_text()))
    assert [row["score"] for row in cm.rank(model, blank, tasks=tasks)] == [
        row["score"] for row in cm.rank(model, log, tasks=tasks)
    ]


def test_equal_keys_in_two_folders_are_kept_apart_unless_pooled(model, log, tasks, tmp_path):
    for machine in "ab":
        (tmp_path / machine).mkdir()
        shutil.copy(log, tmp_path / machine)
        (tmp_path / machine / "notes.txt").write_text("a stray file")
    (tmp_path / "lists").mkdir()
    (listing := tmp_path / "lists" / "both.txt").write_text("a/log.json\n\nb/log.json\n")
    assert cm.evaluate(model, tmp_path, tasks=tasks)["tasks"] == 8
    assert cm.evaluate(model, lists=listing, tasks=tasks, same_machine=True)["tasks"] == 4


def test_a_schedule_over_the_gpus_limits_has_no_score_unless_it_ran(model, tmp_path):
    sketch = cm.Sketch(cm.workload("matmul", 4096, 4, 4), "cuda")
    sketch.bind(sketch.split(sketch.loops("matmul")[0], None)[1], "threadIdx.x")
    too_many, fine = sketch.schedule([2048]), sketch.schedule([64])
    cm.write_log(
        path := tmp_path / "log.json", [cm.Record.of(too_many), cm.Record.of(fine), cm.Record.of(too_many, [0.1])]
    )
    rows = cm.rank(model, path)
    assert [row["score"] is None for row in rows] == [True, False, False]
    assert rows[0]["rank"] == 3


def test_a_users_mistake_exits_with_2_and_one_message(command, log, tasks, tmp_path):
    (junk := tmp_path / "junk").write_text("junk")
    for args, message in (
        (["features", log, "-o", tmp_path / "out.npz"], "log.json:1: nothing defines.*--tasks.*--workloads"),
        (["rank", junk, log, "--tasks", tasks], "junk: not a costmodel model file"),
        (["show", tmp_path / "absent.json"], "no such file"),
        (["features", log, "--tasks", junk, "-o", tmp_path / "out.npz"], "junk: not a task file"),
    ):
        assert re.fullmatch(f"error: .*{message}.*\n", command(*args, status=2).stderr)
    assert not (tmp_path / "out.npz").exists()


def test_a_log_of_failures_is_explained_and_other_logs_still_train(model, log, tasks, tmp_path, caplog):
    (failed := tmp_path / "failed.json").write_text(re.sub(r'"r": \[\[.*?\], \d', '"r": [[1e10], 2', log.read_text()))
    with pytest.raises(CostModelError, match=r"every measurement failed .*host compile error"):
        cm.train(failed, tasks=tasks)
    assert cm.train([failed, log], tasks=tasks, config=model.parent / "brief.toml").info["tasks"] == 4
    assert "failed.json: every measurement failed" in caplog.text


def test_show_summarises_a_log_and_prints_one_record(command, log, tasks):
    first = json.loads(command("show", log, "--json").stdout.splitlines()[0])
    assert first["best_ms"] == pytest.approx(1e3 * np.nanmin([record.time for record in cm.read_log(log)][:24]))
    text = command("show", log, "--line", first["line"], "--tasks", tasks).stdout
    assert str(cm.read_schedule(log, first["line"], tasks)) in text
    assert "B0.unique_bytes" in text


def test_a_name_from_a_file_cannot_reach_the_terminal_as_a_code(command, log, tmp_path):
    (path := tmp_path / "log.json").write_text(
        log.read_text().splitlines()[0].replace('[\\"', '[\\"\\u001b[2J[bold]', 1)
    )
    assert "\\x1b[2J[bold]" in command("show", path).stdout


def test_stray_files_and_a_name_that_is_not_utf8_do_not_stop_a_folder(command, model, log, tasks, tmp_path):
    shutil.copy(log, ours := tmp_path / os.fsdecode(b"caf\xe9 [1].json"))
    strays = {"._a.json": "\0\5", "notes.txt": "hello", "settings.json": '{\n "a": 1\n}', "z.log": "x" * (2 << 20)}
    for name, text in strays.items():
        (tmp_path / name).write_text(text)
    done = command("rank", model, tmp_path, "--tasks", tasks, "--json")
    assert [json.loads(line)["file"] for line in done.stdout.splitlines()] == [str(ours)] * 96
    assert set(re.findall(r"/([\w.]+):1", done.stderr)) == {"settings.json", "z.log"}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_results_that_cannot_be_written_get_a_message(log):
    with open("/dev/full", "w") as full:
        words = [sys.executable, "-m", "costmodel", "show", log, "--json"]
        done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.startswith("error: the output: No space")) == (2, True)


def test_the_public_logs_are_ranked_with_workloads_in_our_language(shared, model):
    folder = shared / "public/ansor"
    logs = [*folder.glob("v0.[23]*"), *folder.glob("x86_*_1k*"), folder / "no_final_newline.json"]
    rows = cm.rank(model, logs, workloads=WORKLOADS, strict=True)
    assert len(rows) > 2000
    assert all(row["score"] is not None for row in rows)
    resnet = cm.rank(model, folder / "v0.5_resnet50_llvm.json", tasks=list((shared / "public/tenset").iterdir()))
    assert sum(row["score"] is not None for row in resnet) == 9


def test_the_built_wheel_holds_one_package_and_its_demo_beats_chance(tmp_path):
    import zipfile

    root = Path(__file__).parents[2]
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=root,
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {"costmodel"}
        wheel.extractall(site := tmp_path / "site")
    code = "import costmodel as c, costmodel.training as t; assert 'site' in t.__file__; print(c.demo()['pairwise'])"
    assert float(subprocess.run([sys.executable, "-c", code], cwd=site, check=True, capture_output=True).stdout) > 0.7
