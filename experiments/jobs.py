"""The commands that make up a study, what each waits for, and what each is known by."""

import shlex
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from envs.files.fingerprints import fingerprint
from experiments.study import HEADS, Study, Variation, options, short_name
from stitch_eval import INCIDENTAL

SCORES, OWN_SCORES = "scores.csv", "scores_own_anchors.csv"


@dataclass(eq=False)
class Job:
    name: str  # its kind comes first
    script: str
    flags: list[str]
    output: Path
    needs: list["Job"]
    seed: int  # the last replicate that it involves
    settings: str  # a hash of all that the study's file says of it and of its needs, but for where they are stored
    fingerprint: str  # a hash of that, and of the code and pictures that they use

    @property
    def kind(self) -> str:
        return self.name.partition("_")[0]

    @property
    def command(self) -> str:
        return shlex.join(["python", self.script, *self.flags])


@dataclass(eq=False)
class Training(Job):
    variation: Variation
    head: str

    @property
    def agent(self) -> str:
        return self.output.parent.name


@dataclass(eq=False)
class Collecting(Job):
    views: dict[str, str]  # with the code of each. A set stays the same set when it gains one.


@dataclass(eq=False)
class Scoring(Job):
    table: str  # the file among the results that its rows join
    controller: Training
    actions: str
    cells: int  # how many agents it plays


def meaning(flags: str) -> dict[str, list[str]]:
    """The flags that can change a result."""
    given = options(shlex.split(flags))
    return {name: values for name, values in given.items() if name.removeprefix("no_") not in INCIDENTAL}


def view_name(one: Variation, visual: str) -> str:
    return f"{one.game} under {short_name(visual)}"


def script_flags(agents: Sequence[Training]) -> list[str]:
    """The user's code that these agents need: their own trainers, and their environment's module."""
    variations = [agent.variation for agent in agents]
    names = [one.script for one in variations if one.script]
    names += [one.env_id.partition(":")[0] for one in variations if ":" in one.env_id]
    return ["--script", *dict.fromkeys(names)] if names else []


@dataclass
class Plan:
    study: Study
    runs: Path
    code: dict[str, str] = field(default_factory=dict)  # see experiments/checks.py
    made: dict[str, Any] = field(default_factory=dict)  # each job is made once, and is then known by its name

    def hashes(self, settings: list[Any], code: list[str], needs: Sequence[Job]) -> dict[str, str]:
        own = fingerprint(settings, [need.settings for need in needs])
        whole = fingerprint(own, [self.code.get(name) for name in code], [need.fingerprint for need in needs])
        return {"settings": own, "fingerprint": whole}

    def same_game(self, one: Variation) -> list[Variation]:
        return [other for other in self.study.variations if other.game == one.game]

    def train(self, one: Variation, head: str, replicate: int) -> Training:
        study = self.study
        agent = f"{one.name}_{head}_{replicate}"
        name = f"train_{agent}"
        if name in self.made:
            return self.made[name]
        script = one.script or f"ppo_{study.suite}.py"
        flags = ["--preset", study.preset] if study.has_presets else []
        if study.suite != "carracing":
            flags += ["--env-id", one.env_id]
        if study.suite != "atari":
            flags += ["--task", one.task]
        seed = 100 * replicate + study.variations.index(one)
        flags += ["--visual", one.visual, "--seed", str(seed), "--head", head]
        extra = f"{study.train_flags} {one.flags}"
        settings = [name, Path(script).name, options(flags), meaning(extra)]
        needs: list[Job] = []
        if head == "relative":
            needs = [self.anchors(one)]
            flags += ["--anchors", str(needs[0].output)]
        flags += ["--run-dir", str(self.runs / agent), *shlex.split(extra)]
        self.made[name] = Training(
            name=name,
            script=script,
            flags=flags,
            output=self.runs / agent / "agent.pt",
            needs=needs,
            seed=replicate,
            variation=one,
            head=head,
            **self.hashes(settings, [one.name], needs),
        )
        return self.made[name]

    def collect(self, label: str, driver: Training, seers: list[Variation], count: int) -> Collecting:
        name = f"anchors_{label}"
        path = self.runs / "anchors" / f"{label}.npz"
        if name in self.made:
            return self.made[name]
        visuals = list(dict.fromkeys(one.visual for one in seers))
        views = {view_name(one, one.visual): self.code.get(view_name(one, one.visual), "") for one in seers}
        flags = ["--drivers", str(driver.output.parent), "--visuals", *visuals]
        # A script or flags of its own may give a variation another view than the driver's, which only its agent knows.
        own = driver.variation.script, driver.variation.flags
        unlike = [one for one in seers if one.seeds and (one.script, one.flags) != own]
        others = [self.train(one, "absolute", one.seeds[0]) for one in unlike]
        if others:
            flags += ["--encoders", *(str(agent.output.parent) for agent in others)]
            views |= {agent.fingerprint: "" for agent in others}
        flags += ["--num-anchors", str(count), "--out", str(path), *script_flags([driver, *others])]
        flags += shlex.split(self.study.anchor_flags)
        settings = [name, count, short_name(visuals[0]), meaning(self.study.anchor_flags)]
        self.made[name] = Collecting(
            name=name,
            script="collect_anchors.py",
            flags=flags,
            output=path,
            needs=[driver, *others],
            seed=driver.seed,
            views=views,
            **self.hashes(settings, ["collect_anchors.py"], [driver]),
        )
        return self.made[name]

    def anchors(self, one: Variation) -> Collecting:
        """A game's one shared set, driven by its first agent, so that relative heads join across replicates too."""
        first = self.same_game(one)[0]
        seers = [other for other in self.same_game(one) if other.roles or "relative" in other.heads]
        return self.collect(one.game, self.train(first, "absolute", first.seeds[0]), seers, self.study.num_anchors)

    def score(
        self, kind: str, encoders: Sequence[Training | str], controller: Training, anchors: Job | None, *choices: str
    ) -> Iterator[Scoring]:
        """A job for each way to take actions. An encoder that is only a visual is an untrained one."""
        study = self.study
        chosen = options(choices)
        agents = [*(job for job in encoders if isinstance(job, Training)), controller]
        needs: list[Job] = [*agents, anchors] if anchors else [*agents]
        names = [str(job.output.parent) if isinstance(job, Training) else f"untrained:{job}" for job in encoders]
        flags = ["--encoders", *names, "--controllers", str(controller.output.parent)]
        if anchors:
            flags += ["--anchors", str(anchors.output)]
        flags += choices
        visuals = [job for job in encoders if isinstance(job, str)] + chosen.get("play_visuals", [])
        code = ["stitch_eval.py", *(view_name(controller.variation, visual) for visual in visuals)]
        methods = set(chosen.get("methods", [])) - {"default"}
        cells = len(encoders) * max(len(methods), 1) * max(len(chosen.get("play_visuals", [])), 1)
        for actions in study.actions:
            name = f"{kind}_{controller.agent}_{actions}"
            # The number of episodes is left out, since those that were played serve any other number.
            hashes = self.hashes([name, options(flags), meaning(study.stitch_flags)], code, needs)
            output = self.runs / "scores" / f"{name}_{hashes['fingerprint']}.csv"
            rest = ["--actions", actions, "--episodes", str(study.episodes), "--out", str(output)]
            rest += [*script_flags(agents), *shlex.split(study.stitch_flags)]
            yield Scoring(
                name=name,
                script="stitch_eval.py",
                flags=flags + rest,
                output=output,
                needs=needs,
                seed=max(job.seed for job in needs),
                table=OWN_SCORES if kind.startswith("own") else SCORES,
                controller=controller,
                actions=actions,
                cells=cells,
                **hashes,
            )

    def for_agent(self, one: Variation, head: str, seed: int) -> Iterator[Scoring]:
        """An agent's own score, then its controller under each encoder."""
        study = self.study
        agent = self.train(one, head, seed)
        elsewhere = ["--play-visuals", *one.play_visuals] if one.play_visuals else []
        yield from self.score("score", [agent], agent, None, *elsewhere)
        seers = [other for other in self.same_game(one) if "encoder" in other.roles]
        seers = [other for other in seers if head in other.heads and seed in other.seeds]
        if "controller" not in one.roles or not seers:
            return
        groups = {"": [self.train(other, head, seed) for other in seers if other != one]}
        if one in seers and len(one.seeds) > 1:  # a variation meets itself from the replicate before
            groups["twin"] = [self.train(one, head, one.seeds[one.seeds.index(seed) - 1])]
        groups = {group: encoders for group, encoders in groups.items() if encoders}

        if head == "relative":
            methods = [name for name in study.methods if name == "relative"]
        else:
            methods = [name for name in study.methods if name not in ("relative", "untrained")]
        if methods:
            for group, encoders in groups.items():
                yield from self.score(f"stitch{group}", encoders, agent, self.anchors(one), "--methods", *methods)
        if head == "absolute" and "untrained" in study.methods:
            visuals = list(dict.fromkeys(other.visual for other in seers))
            yield from self.score("untrained", visuals, agent, self.anchors(one), "--seed", str(seed))
        if head == "absolute" and study.own_anchors:
            for group, encoders in groups.items():
                own = self.collect(f"own_{one.name}_{seed}", agent, [one, *seers], study.own_anchors)
                yield from self.score(f"own{group}", encoders, agent, own)

    def jobs(self) -> list[Job]:
        """Replicate by replicate, each job after those that it needs."""
        found: list[Job] = []
        for seed in self.study.seeds:
            for head in HEADS:
                for one in self.study.variations:
                    if seed in one.seeds and head in one.heads:
                        found += self.for_agent(one, head, seed)
        return with_needs(sorted(found, key=lambda job: job.seed))


def with_needs(jobs: Sequence[Job], skip: Container[Job] = ()) -> list[Job]:
    ordered: dict[Job, None] = {}
    for job in jobs:
        if job not in skip and job not in ordered:
            ordered |= dict.fromkeys([*with_needs(job.needs, skip), job])
    return list(ordered)
