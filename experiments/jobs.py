"""The commands that make up a study, and what each waits for."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from experiments.study import Study, Variation


@dataclass(frozen=True)
class Job:
    name: str  # its kind comes first
    script: str
    flags: tuple[str, ...]
    output: Path
    needs: tuple["Job", ...] = ()
    seed: int = 0  # the last replicate that it involves

    @property
    def kind(self) -> str:
        return self.name.partition("_")[0]

    @property
    def command(self) -> str:
        return shlex.join(["python", self.script, *self.flags])


def words(*flags: object, extra: str) -> tuple[str, ...]:
    return (*map(str, flags), *shlex.split(extra))


@dataclass
class Plan:
    study: Study
    runs: Path
    results: Path

    def train(self, one: Variation, head: str, seed: int) -> Job:
        study, name = self.study, f"{one.name}_{head}_{seed}"
        game = ("--env-id", one.env_id) if study.suite == "atari" else ("--task", one.task)
        needs = (self.anchors(one),) if head == "relative" else ()
        flags = words(
            "--preset", study.preset, *game, "--visual", one.visual, "--seed", 100 * seed + study.variations.index(one),
            "--head", head, *(("--anchors", needs[0].output) if needs else ()), "--run-dir", self.runs / name,
            extra=study.train_flags,
        )  # fmt: skip
        return Job(f"train_{name}", f"ppo_{study.suite}.py", flags, self.runs / name / "agent.pt", needs, seed)

    def collect(self, name: str, driver: Job, visuals: list[str], count: int) -> Job:
        path = self.runs / "anchors" / f"{name}.npz"
        flags = words(
            "--drivers", driver.output.parent, "--visuals", *dict.fromkeys(visuals), "--num-anchors", count,
            "--out", path, extra=self.study.anchor_flags,
        )  # fmt: skip
        return Job(f"anchors_{name}", "collect_anchors.py", flags, path, (driver,), driver.seed)

    def same_game(self, one: Variation) -> list[Variation]:
        return [other for other in self.study.variations if other.game == one.game]

    def anchors(self, one: Variation) -> Job:
        """A game's one shared set, driven by its first agent, so that relative heads join across replicates too."""
        first = self.same_game(one)[0]
        visuals = [other.visual for other in self.same_game(one) if other.roles or "relative" in other.heads]
        return self.collect(one.game, self.train(first, "absolute", first.seeds[0]), visuals, self.study.num_anchors)

    def stitch(
        self, name: str, encoders: list[Job | str], controller: Job, anchors: Job | None, *flags: object,
        out: str = "scores.csv",
    ) -> Iterator[Job]:  # fmt: skip
        needs = tuple(job for job in (*encoders, controller, anchors) if isinstance(job, Job))
        for actions in self.study.actions if encoders else ():
            command = words(
                "--encoders", *(job.output.parent if isinstance(job, Job) else job for job in encoders),
                "--controllers", controller.output.parent, *(("--anchors", anchors.output) if anchors else ()), *flags,
                "--actions", actions, "--episodes", self.study.episodes, "--out", self.results / out,
                extra=self.study.stitch_flags,
            )  # fmt: skip
            label = f"{name}_{controller.output.parent.name}_{actions}"
            yield Job(label, "stitch_eval.py", command, self.results / out, needs, max(job.seed for job in needs))

    def for_agent(self, one: Variation, head: str, seed: int) -> Iterator[Job]:
        """An agent's own score, then its controller under each encoder."""
        study, agent = self.study, self.train(one, head, seed)
        yield from self.stitch("score", [agent], agent, None, *(["--play-visuals"] * bool(one.play_visuals)),
                               *one.play_visuals)  # fmt: skip
        if "controller" not in one.roles:
            return
        seers = [other for other in self.same_game(one) if "encoder" in other.roles and head in other.heads]
        seers = [other for other in seers if seed in other.seeds]
        groups: dict[str, list[Job | str]] = {"": [self.train(other, head, seed) for other in seers if other != one]}
        if one in seers and len(one.seeds) > 1:  # a variation meets itself from the replicate before
            groups["twin"] = [self.train(one, head, one.seeds[one.seeds.index(seed) - 1])]
        visuals = [other.visual for other in seers]
        methods = [
            name for name in study.methods if name != "untrained" and (name == "relative") == (head != "absolute")
        ]

        for group, encoders in groups.items() if methods else ():
            yield from self.stitch(f"stitch{group}", encoders, agent, self.anchors(one), "--methods", *methods)
        if head == "absolute" and "untrained" in study.methods:
            fresh: list[Job | str] = [f"untrained:{visual}" for visual in dict.fromkeys(visuals)]
            yield from self.stitch("untrained", fresh, agent, self.anchors(one), "--seed", seed)
        if head == "absolute" and study.own_anchors:
            own = self.collect(f"own_{one.name}_{seed}", agent, [one.visual, *visuals], study.own_anchors)
            for group, encoders in groups.items():
                yield from self.stitch(f"own{group}", encoders, agent, own, out="scores_own_anchors.csv")

    def jobs(self) -> list[Job]:
        """Replicate by replicate, each job after those that it needs."""
        found = [
            job
            for seed in self.study.seeds
            for head in ("absolute", "relative")
            for one in self.study.variations
            if seed in one.seeds and head in one.heads
            for job in self.for_agent(one, head, seed)
        ]
        return with_needs(sorted(found, key=lambda job: job.seed))


def with_needs(jobs: list[Job], skip: frozenset[Job] = frozenset()) -> list[Job]:
    ordered: dict[Job, None] = {}
    for job in jobs:
        if job not in skip and job not in ordered:
            ordered |= dict.fromkeys([*with_needs(list(job.needs), skip), job])
    return list(ordered)
