"""tools/compare.py, on runs and scores whose right answers are known by hand."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from conftest import PRETRAINED, ROOT, call, refusal, rows

from tools import compare
from tools.comparing import plots
from tools.comparing.arms import Arm
from tools.comparing.curves import smoothed
from tools.comparing.outputs import MARK
from tools.comparing.summaries import summarise

HEADER = (ROOT / "results/carracing/scores.csv").read_text().partition("\n")[0].split(",")


def make_run(name, seed, scores, finished=True, **settings):
    """A run with an evaluation every 100 steps."""
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    config = {"script": "base", "code": "h1", "total_timesteps": 300, "learning_rate": 0.001, "head": "absolute"}
    (folder / "config.json").write_text(json.dumps(config | {"seed": seed, "run_dir": name} | settings))
    lines = [f"{100 * step},{score / 2},{score}" for step, score in enumerate(scores, 1)]
    (folder / "metrics.csv").write_text("\n".join(["global_step,charts/episodic_return,eval/score", *lines, ""]))
    (folder / ("agent.pt" if finished else "checkpoint.pt")).touch()


def trained(encoder=(), **both):
    """The columns that say what trained each half."""
    flags = {"script": "base", "code": "h1", "size": 48, "head": "absolute", "task": "standard"} | both
    return {"encoder_training": json.dumps(flags | dict(encoder)), "controller_training": json.dumps(flags)}


def earlier(name, seed, score, **columns):
    """A whole agent's episode, from a release whose rows did not say what trained it."""
    agent = {"encoder": name, "controller": name, "controller_seed": seed}
    return episodes(seed, [score], encoder_training="", controller_training="", **agent, **columns)


def episodes(seed, scores, **columns):
    pair = {"encoder": f"runs/red_{seed}", "controller": f"runs/green_{seed}", "env_id": "CarRacing-v3"}
    pair |= {"encoder_seed": seed, "controller_seed": 10 + seed, "method": "svd", "default": 0, "num_anchors": 50}
    pair |= {"encoder_visual": "red", "play_visual": "red", "controller_visual": "green", "length": 9, "capped": 0}
    pair |= trained()
    return [pair | {"episode_seed": index, "score": score} | columns for index, score in enumerate(scores, 1)]


def write_scores(*groups):
    played = [row for group in groups for row in group]
    with open("scores.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys([*HEADER, *(name for row in played for name in row)]))
        writer.writeheader()
        writer.writerows(row | {"key": f"h{index}"} for index, row in enumerate(played))


@pytest.fixture
def arms(monkeypatch):
    """The table for some paths, without the second that drawing takes."""

    def table(*paths):
        monkeypatch.setattr(plots, "picture", lambda *_: MARK.encode())
        call(compare, *paths, "--out", "out")
        return {row["arm"]: row for row in rows("out/table.csv")}

    return table


def means(table):
    return {name: row["mean"] for name, row in table.items()}


def figures(row):
    return int(row["seeds"]), float(row["mean"]), float(row["low"]), float(row["high"]), row["spread"]


def test_four_seeds_give_an_interval_and_fewer_their_range():
    # The deviation is 2.582, and Student's t for three degrees of freedom is 3.182.
    assert summarise([2, 4, 6, 8]) == pytest.approx((5, 5 - 4.108, 5 + 4.108, 4), abs=1e-3)
    assert summarise([2, 4, 9]) == (5, 2, 9, 3)
    assert [summarise([1] * count).spread for count in (1, 3, 4)] == ["one seed", "range", "95% interval"]


@pytest.mark.slow
def test_an_idea_and_its_baseline_give_every_file(capsys):
    for seed in (1, 2):
        make_run(f"base_{seed}", seed, [0, 5, 10 * seed], device=f"cuda:{seed}")
        make_run(f"idea_{seed}", seed, [0, 9, 30 * seed], script="idea", code="h2", its_own_flag=3)
    call(compare, "runs/", "runs/base_1/agent.pt", "--out", "out")
    table = {row["arm"]: figures(row) for row in rows("out/table.csv")}
    assert table == {"script=base": (2, 15, 10, 20, "range"), "script=idea": (2, 45, 30, 60, "range")}
    for text in (capsys.readouterr().out, Path("out/table.md").read_text(), Path("out/table.tex").read_text()):
        assert "range 30.0 to 60.0" in text and "interval" not in text
    for name in ("curves", "bars"):
        assert Path(f"out/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert Path(f"out/{name}.pdf").read_bytes().startswith(b"%PDF")

    write_scores(episodes(1, [1]))
    call(compare, "scores.csv", "--out", "out")
    assert not list(Path("out").glob("curves.*")), "those were the earlier comparison's"


def test_arms_are_named_by_what_differs(arms):
    make_run("a", 1, [1])
    make_run("b", 1, [2], learning_rate=0.01)
    make_run("c", 1, [3], code="h2")
    assert list(arms("runs/a", "runs/b")) == ["learning_rate=0.001", "learning_rate=0.01"]
    assert list(arms("runs/a", "runs/c")) == ["code=h1", "code=h2"]
    make_run("d", 2, [5], learning_rate=0.01)
    assert figures(arms("runs/a", "runs/d", "--ignore", "learning-rate")["base"])[:2] == (2, 3)


def test_unfinished_runs_are_never_averaged_with_finished_ones(arms):
    make_run("a", 1, [10, 20, 30])
    make_run("b", 2, [1], finished=False)
    make_run("c", 1, [10, 20], finished=False, script="idea")
    make_run("d", 2, [14], finished=False, script="idea")
    make_run("e", 1, [], finished=False, script="new")
    with open("runs/d/metrics.csv", "a") as file:
        file.write("200,7")  # a line that is being written
    table = arms("runs")
    assert (table["script=base"]["mean"], table["script=idea"]["mean"], table["script=new"]["mean"]) == ("30", "12", "")
    assert table["script=base"]["measured_on"] == "validation at step 300, without 1 unfinished"
    assert table["script=idea"]["measured_on"] == "validation at step 100, unfinished"


def test_a_band_ends_with_the_shortest_run():
    ax = plots.new_figure(1, 1).subplots()
    solid = plots.draw_curve(ax, [{0: 0, 10: 10, 20: 40}, {0: 2, 5: 3, 10: 20}], color="C0")
    assert solid.get_xydata().tolist() == [[0, 1], [5, 4], [10, 15]]
    assert ax.lines[0].get_xydata().tolist()[-1] == [20, 40]
    assert ax.collections[0].get_paths()[0].get_extents().extents.tolist() == [0, 0, 10, 20]


def test_the_last_episode_is_smoothed_with_its_neighbours():
    last = 3_889_152  # last / (last / 50) rounds to just over 50
    assert smoothed({1: 7, last - 1: 10, last: 30}, last) == {1: 7, last: 20}


def test_runs_whose_config_names_no_script_and_that_have_no_curve(arms):
    car = ROOT / "tests/stored/0.1.0/absolute"
    breakout = PRETRAINED / "breakout_plain"
    shutil.copytree(car, "runs/old", ignore=shutil.ignore_patterns("metrics.csv"))
    table = arms("runs/old", breakout)
    assert list(table) == ["CarRacing-v3: ppo_carracing", "BreakoutNoFrameskip-v4: ppo_atari"]
    scores = [float(rows(folder / "metrics.csv")[-1]["eval/score"]) for folder in (car, breakout)]
    assert [float(row["mean"]) for row in table.values()] == pytest.approx(scores, abs=0.01)


def test_a_seed_is_an_agent_and_an_episode_counts_once(arms):
    crossed = [episodes(seed, [100], encoder_seed=other, method="ridge") for seed in (1, 2) for other in (1, 2)]
    write_scores(episodes(1, [10, 20]), episodes(1, [10], default=1), episodes(2, [30, 40]), *crossed)
    table = arms("scores.csv", "scores.csv")
    assert figures(table["method=svd"]) == (2, 25, 15, 35, "range")
    assert table["method=ridge"]["spread"] == "range", "four pairs of two agents each are not four seeds"


def test_estimated_pairs_are_always_named(arms):
    unlike = {
        "encoder_visual": "blue",
        "play_visual": "blue",
        "method": "tuned",
        "num_anchors": 70,
        "actions": "sampled",
    }
    write_scores(episodes(1, [10], pairs="exact"), episodes(1, [20], pairs="estimated", **unlike))
    assert list(arms("scores.csv")) == [
        "encoder_visual=red, method=svd",
        "encoder_visual=blue, method=tuned, pairs=estimated",
    ]


def test_scores_from_before_and_after_an_edit_stay_apart(arms):
    write_scores(episodes(1, [10, 20], agent_hash="ha"), episodes(1, [50, 60], agent_hash="hb"))
    assert means(arms("scores.csv")) == {"version=1": "15", "version=2": "55"}


def test_other_episodes_are_pooled_only_for_the_same_agent_and_purpose(arms):
    played = [(1, 10, "ha"), (2, 20, "ha"), (100_000, 70, "ha"), (3, 90, "hb")]
    write_scores(*(episodes(1, [score], episode_seed=seed, agent_hash=agent) for seed, score, agent in played))
    assert means(arms("scores.csv")) == {
        "episodes=reported, version=1": "15",
        "episodes=reported, version=2": "90",
        "episodes=validation, version=1": "70",
    }


def test_a_seed_is_never_pooled_with_a_version_that_may_not_be_its_own(arms):
    write_scores(episodes(1, [10], agent_hash="ha"), episodes(1, [50], agent_hash="hb"), episodes(2, [60]))
    assert sorted(means(arms("scores.csv")).values()) == ["10", "50", "60"]


def test_an_edited_env_is_another_arm(arms):
    write_scores(episodes(1, [1], env_code="hold"), *(episodes(seed, [10 * seed], env_code="hnew") for seed in (1, 2)))
    assert means(arms("scores.csv")) == {"env_code=hold": "1", "env_code=hnew": "15"}
    write_scores(episodes(1, [1], env_code="hold"), episodes(1, [10], env_code="hnew", method="ridge"))
    assert list(arms("scores.csv")) == ["method=svd, env_code=hold", "method=ridge, env_code=hnew"]


def test_ignoring_a_visual_pools_its_envs_too(arms):
    blue = episodes(2, [20], encoder_visual="blue", play_visual="blue", env_code="hblue")
    write_scores(episodes(1, [10], env_code="hred"), blue)
    assert list(arms("scores.csv")) == ["encoder_visual=red", "encoder_visual=blue"]
    assert means(arms("scores.csv", "--ignore", "encoder_visual")) == {"svd": "15"}


def test_rows_bear_their_own_training_whatever_their_folders_hold(arms):
    make_run("red_1", 1, [0], learning_rate=0.5)
    rates = ((1, 0.001), (2, 0.001), (1, 0.01))
    write_scores(*(episodes(seed, [score], **trained(learning_rate=rate)) for score, (seed, rate) in enumerate(rates)))
    assert means(arms("scores.csv")) == {"learning_rate=0.001": "0.5", "learning_rate=0.01": "2"}
    assert figures(arms("scores.csv", "--ignore", "learning_rate")["svd"])[:2] == (3, 1)


def test_a_table_is_the_same_from_any_folder(arms, monkeypatch):
    forest = {"encoder_visual": "./art/forest.png", "play_visual": "./art/forest.png"}
    write_scores(episodes(1, [10], **trained(size=48)), episodes(2, [20], **trained(size=64), **forest))
    table = arms("scores.csv")
    assert list(table) == ["encoder_visual=red, size=48", "encoder_visual=./forest.png, size=64"]
    monkeypatch.chdir("out")
    assert arms("../scores.csv") == table


def test_saved_stitches_are_told_apart_by_their_maps(arms):
    maps = [{"stitched": {"method": "ridge", "num_anchors": count}} for count in (50, 400)]
    write_scores(*(episodes(seed, [seed], **trained(encoder=one)) for seed, one in enumerate(maps)))
    assert list(arms("scores.csv")) == ["encoder_stitched_num_anchors=50", "encoder_stitched_num_anchors=400"]


def test_what_an_agent_trained_with_never_hides_what_it_played_with(arms):
    played = [(0.25, 0.25), (0.0, 0.25), (0.0, 0.5)]
    write_scores(*(episodes(1, [1], **trained(sticky_actions=was), sticky_actions=now) for was, now in played))
    assert len(arms("scores.csv")) == 3


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        ("runs/idea_1", "runs/idea_2", 1),
        ("runs/seed1/idea", "runs/seed2/idea", 1),
        ("idea_s01.pt", "idea_s02.pt", 1),
        ("arms/size48", "arms/size64", 2),
        ("anchors_50", "anchors_400", 2),
        ("layers1", "layers2", 2),
        ("one/run_1", "other/run_2", 2),
        ("runs/ppo_gym_plain_absolute_s1_0a1b2c3d", "runs/ppo_gym_plain_absolute_s2_4e5f6a7b", 2),
    ],
)
def test_earlier_rows_are_one_arm_only_if_their_paths_differ_in_the_seed_alone(arms, first, second, count):
    write_scores(earlier(first, 1, 10), earlier(second, 2, 20))
    assert len(arms("scores.csv")) == count
    assert means(arms("scores.csv", "--ignore", "name", "init_from")) == {"svd": "15"}


def test_earlier_rows_of_a_study_are_pooled_over_its_replicates(arms):
    write_scores(earlier("runs/s/red_absolute_1", 101, 10), earlier("runs/s/red_absolute_2", 201, 20))
    assert means(arms("scores.csv")) == {"svd": "15"}


def test_earlier_rows_keep_their_envs_apart_and_borrow_no_flags(arms):
    make_run("a_1", 1, [0], learning_rate=0.5)
    write_scores(earlier("runs/a_1", 1, 10, env_hash="hold"), earlier("runs/a_2", 2, 20, env_hash="hnew"))
    assert means(arms("scores.csv")) == {"env_hash=hold": "10", "env_hash=hnew": "20"}


def test_a_damaged_training_cell_is_refused():
    write_scores(episodes(1, [1], encoder_training='{"size":4'))
    assert "encoder_training" in refusal(compare, "scores.csv")


def test_runs_that_differ_in_an_ignored_setting_both_count(arms):
    make_run("a", 1, [10], init_from="one")
    make_run("b", 1, [20], init_from="other", resume="runs/b")
    assert figures(arms("runs", "runs/a", "--ignore", "init_from")["base"])[:2] == (2, 15)
    assert "nearest are init_from" in refusal(compare, "runs", "--ignore", "init_form")


def test_tiny_scores_show_beside_large_ones(arms):
    write_scores(episodes(1, [1e-4, 2e-4]), episodes(2, [3e-4]), episodes(1, [900], controller_task="slow"))
    arms("scores.csv")
    assert "| 0.000225 | range 0.00015 to 0.0003 |" in Path("out/table.md").read_text()
    assert "| 900.0 |" in Path("out/table.md").read_text()


@pytest.mark.parametrize("separator", [", ", ";", "\t"])
def test_metrics_are_read_however_they_were_saved(arms, separator):
    make_run("a", 1, [10, 20, 30])
    table = arms("runs")
    metrics = Path("runs/a/metrics.csv")
    metrics.write_text(metrics.read_text().replace(",", separator), "utf-8-sig", newline="\r\n")
    assert arms("runs") == table


def test_a_default_that_differs_between_seeds_is_one_arm(arms):
    write_scores(episodes(1, [10], method="ridge", default=1), episodes(2, [20], method="kernel", default=1))
    assert means(arms("scores.csv")) == {"default": "15"}


def test_cuts_are_never_pooled_and_a_file_without_them_has_none(arms):
    write_scores(episodes(1, [10], method="local"))
    Path("scores.csv").rename("old.csv")
    played = [(2, 20, ""), (1, 40, "1"), (2, 60, "1.0"), (3, 90, "2")]
    write_scores(*(episodes(seed, [score], method="local", cut=cut, chance_cka=seed) for seed, score, cut in played))
    assert means(arms("old.csv", "scores.csv")) == {"no cut": "15", "cut=1": "50", "cut=2": "90"}
    assert means(arms("old.csv")) == {"local": "10"}


@pytest.fixture
def drawn(monkeypatch):
    """The axes of one figure, with nothing else drawn or written."""

    def axes(name, *flags):
        found = {}
        monkeypatch.setattr(plots, "bars_figure", lambda _: None)
        monkeypatch.setattr(plots, "curves_figure", lambda _: None)
        monkeypatch.setattr(compare, "write_comparison", lambda _, figures, __: found.update(figures) or [])
        call(compare, *flags)
        return found[name].axes if name in found else []

    return axes


def lines_in(ax):
    """Each line's points. A level line is only its score."""
    names = [text.get_text().replace("\n", " ") for text in ax.get_legend().get_texts()]
    lines = [line for line in ax.lines if line.get_markerfacecolor() != "white"]
    shapes = [line.get_ydata()[0] if line.get_linestyle() == ":" else dict(line.get_xydata()) for line in lines]
    return dict(zip(names, shapes, strict=True))


def cells_in(ax):
    encoders = [label.get_text() for label in ax.get_yticklabels()]
    controllers = [label.get_text() for label in ax.get_xticklabels()]
    texts = {text.get_position(): text.get_text() for text in ax.texts}
    table = [[texts.get((column, row)) for column in range(len(controllers))] for row in range(len(encoders))]
    return encoders, controllers, table


def whole(seed, score, **columns):
    return episodes(seed, [score], **{"method": "end_to_end", "default": 1, "num_anchors": ""} | columns)


def cell(encoder, controller, score, **columns):
    visuals = {"encoder_visual": encoder, "play_visual": encoder, "controller_visual": controller}
    return episodes(1, [score], **visuals | columns)


def own(visual, score, **columns):
    return cell(visual, visual, score, method="end_to_end", default=1, num_anchors="", **columns)


def test_a_line_has_a_band_and_an_agents_own_score_is_level(drawn):
    played = [(1, 1000, 70), (2, 1000, 90), (1, 16, 10), (2, 16, 30)]
    svd = [episodes(seed, [score], num_anchors=count) for seed, count, score in played]
    write_scores(*svd, episodes(1, [5], method="local", num_anchors=16), whole(1, 100), whole(2, 110))
    [ax] = drawn("lines", "scores.csv", "--x", "num-anchors")
    assert lines_in(ax) == {"method=svd": {16: 20, 1000: 80}, "method=local": {16: 5}, "method=end_to_end": 105}
    band = {tuple(corner) for corner in ax.collections[0].get_paths()[0].vertices}
    assert band == {(16, 10), (16, 30), (1000, 70), (1000, 90)}
    assert ax.get_xscale() == "log"


@pytest.mark.parametrize(
    ("rates", "scale"), [((0.1, 0.2, 0.9), "linear"), ((1e-5, 1e-4, 1e-3), "log"), ((0, 1e-4, 1e-2), "symlog")]
)
def test_runs_are_drawn_against_a_setting(drawn, rates, scale):
    for score, rate in enumerate(rates):
        make_run(f"a_{score}", 1, [score], learning_rate=rate, finished=score > 0)
    make_run("b", 1, [7], learning_rate=None)
    [ax] = drawn("lines", "runs", "--x", "learning rate")
    assert lines_in(ax) == {"base": {rates[0]: 0, rates[1]: 1, rates[2]: 2}, "learning_rate=None": 7}
    assert ax.get_xscale() == scale
    [hollow] = [line for line in ax.lines if line.get_markerfacecolor() == "white"]
    assert hollow.get_xydata().tolist() == [[rates[0], 0]]


def test_a_default_that_changes_along_x_is_one_line(drawn):
    winners = [(16, "ridge", 10), (64, "kernel", 20), (256, "ridge", 30)]
    defaults = [episodes(1, [score], method=method, num_anchors=count, default=1) for count, method, score in winners]
    write_scores(*defaults)
    default = {16: 10, 64: 20, 256: 30}
    assert lines_in(*drawn("lines", "scores.csv", "--x", "num_anchors")) == {"default": default}
    write_scores(*defaults, episodes(1, [15], method="ridge", num_anchors=64))
    found = lines_in(*drawn("lines", "scores.csv", "--x", "num_anchors"))
    assert found == {"method=ridge": {16: 10, 64: 15, 256: 30}, "method=default": default}


def test_no_cut_is_level_beside_the_cuts(drawn):
    write_scores(*(episodes(1, [score], method="local", cut=cut) for cut, score in (("", 5), (2, 20), (1, 30))))
    assert lines_in(*drawn("lines", "scores.csv", "--x", "cut")) == {"local": {1: 30, 2: 20}, "no cut": 5}


def test_a_setting_means_the_half_in_which_it_varies(drawn):
    stitched = [episodes(1, [size], **trained(encoder={"size": 48}, size=size)) for size in (48, 64)]
    wholes = [whole(1, 2 * size, **trained(size=size)) for size in (48, 64)]
    write_scores(*stitched, *wholes)
    found = lines_in(*drawn("lines", "scores.csv", "--x", "size"))
    assert found == {"method=svd": {48: 48, 64: 64}, "method=end_to_end": {48: 96, 64: 128}}
    write_scores(*stitched, episodes(1, [1], **trained(encoder={"size": 96})))
    assert "controller_size or encoder_size" in refusal(compare, "scores.csv", "--x", "size")


def test_a_line_passes_through_the_value_that_its_agent_trained_with(drawn):
    played = [(0.0, 20), (0.25, 5)]
    write_scores(*(whole(1, score, sticky_actions=now, **trained(sticky_actions=0.0)) for now, score in played))
    assert lines_in(*drawn("lines", "scores.csv", "--x", "sticky_actions")) == {"end_to_end": {0: 20, 0.25: 5}}


@pytest.mark.parametrize(
    ("x", "cause"), [("anchors", "no setting"), ("chance_cka", "no setting"), ("encoder_visual", "no numbers")]
)
def test_an_x_that_cannot_be_drawn_is_refused_with_those_that_can(x, cause):
    write_scores(cell("008000", "red", 1, chance_cka=0.1), cell("000080", "red", 2, num_anchors=9, chance_cka=0.2))
    message = refusal(compare, "scores.csv", "--x", x, "--out", "out")
    assert cause in message
    assert message.strip().endswith("choose from num_anchors")
    assert not Path("out").exists()


def test_an_ignored_x_is_refused():
    write_scores(episodes(1, [1]))
    assert "--ignore pools" in refusal(compare, "scores.csv", "--x", "num_anchors", "--ignore", "num-anchors")


def test_a_grid_has_a_panel_for_each_method_and_own_scores_on_the_diagonal(drawn):
    naive = {"method": "naive", "num_anchors": ""}
    write_scores(
        cell("red", "green", 70, method="ridge", default=1),
        cell("green", "red", 80, method="kernel", default=1),
        cell("blue", "red", 60, method="ridge", default=1),
        cell("red", "green", 11, **naive),
        cell("green", "red", 12, **naive),
        cell("red", "red", 13, **naive),
        own("red", 90),
        own("green", 95),
        own("green", 55, actions="sampled"),
    )
    axes = drawn("heatmap", "scores.csv")
    assert {ax.get_title(): cells_in(ax) for ax in axes} == {
        "method=default": (["green", "red", "blue"], ["green", "red"], [["(95)", "80"], ["70", "(90)"], [None, "60"]]),
        "method=naive": (["green", "red"], ["green", "red"], [["(95)", "12"], ["11", "13\n(90)"]]),
    }
    assert {ax.images[0].get_clim() for ax in axes} == {(11, 95)}


def test_each_cut_has_its_own_panel(drawn):
    sides = [("red", "green"), ("green", "red")]
    stitched = [cell(*pair, score, method="local", cut=cut) for pair in sides for cut, score in (("", 10), (1, 20))]
    write_scores(*stitched, own("red", 90))
    assert {ax.get_title(): cells_in(ax)[2] for ax in drawn("heatmap", "scores.csv")} == {
        "no cut": [["(90)", "10"], ["10", None]],
        "cut=1": [["(90)", "20"], ["20", None]],
    }


def test_one_row_or_unrelated_couples_are_no_grid(drawn):
    write_scores(cell("red", "green", 1), cell("red", "blue", 2), own("red", 3), own("green", 4))
    assert not drawn("heatmap", "scores.csv")
    write_scores(cell("red", "green", 1), cell("far", "blue", 2))
    assert not drawn("heatmap", "scores.csv")


@pytest.mark.slow
def test_lines_and_heatmaps_are_written_and_only_our_stale_ones_removed():
    write_scores(cell("red", "green", 1), cell("green", "red", 2), own("red", 3))
    call(compare, "scores.csv", "--x", "num_anchors", "--out", "out")
    for name in ("lines", "heatmap"):
        assert Path(f"out/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert Path(f"out/{name}.pdf").read_bytes().startswith(b"%PDF")
    Path("out/heatmap.pdf").write_text("mine")
    assert "heatmap.pdf" in refusal(compare, "scores.csv", "--out", "out")
    write_scores(episodes(1, [1]))
    call(compare, "scores.csv", "--out", "out")
    assert {path.name for path in Path("out").glob("*.p*")} == {"bars.png", "bars.pdf", "heatmap.pdf"}


def test_names_stay_text_in_every_format(arms):
    name = r"=a|b_c $x$ 5% \input{y} <i>"
    make_run("a", 1, [1], script=name)
    assert list(arms("runs")) == [f"'{name}"]
    plots.bars_figure([Arm({}, "", summarise([1]), name="$x_$")]).draw_without_rendering()  # as mathematics, it fails
    assert r"| =a\|b_c \$x\$ 5% \\input{y} \<i\> |" in Path("out/table.md").read_text()
    assert r"=a\textbar{}b\_c \$x\$ 5\% \textbackslash{}input\{y\} \textless{}i" in Path("out/table.tex").read_text()


@pytest.mark.parametrize("name", ["table.csv", "bars.png"])
def test_somebody_elses_file_is_never_replaced(name):
    write_scores(episodes(1, [1]))
    Path(name).write_text("mine")
    assert name in refusal(compare, "scores.csv", "--out", ".")
    assert Path(name).read_text() == "mine" and not Path("table.md").exists()


@pytest.mark.parametrize("score", ["", "NaN"])
def test_a_score_that_is_no_number_is_refused(score):
    write_scores(episodes(1, [1, score]))
    assert "scores.csv" in refusal(compare, "scores.csv")


def test_paths_that_hold_nothing_are_refused():
    Path("empty").mkdir()
    assert "empty holds no run" in refusal(compare, "empty")
    assert "nothing at missing" in refusal(compare, "missing")
