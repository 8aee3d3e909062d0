#!/usr/bin/env bash
# The figures of docs/your_environment.md and docs/training.md, a part at a time: bash experiments/gym_envs.sh catch
# Runs and scores that are already there are kept. PYTHON and OUT name another interpreter and folder of results.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
out=${OUT:-results}
one_core=(--num-workers 1 --device cpu)

# Two agents, with a look and a seed each, stitched both ways. Takes a name, the second look, then the trainer's flags.
both_ways() {
    local first=runs/gym/$1_1 second=runs/gym/$1_2
    "$python" ppo_gym.py "${@:3}" "${one_core[@]}" --seed 1 --run-dir "$first"
    "$python" ppo_gym.py "${@:3}" "${one_core[@]}" --seed 2 --run-dir "$second" --visual "$2"
    local flags=(--baselines --episodes "$episodes" --out "$out/gym_scores.csv" --device cpu ${module:+--script "$module"})
    "$python" stitch_eval.py --encoders "$second" --controllers "$first" "${flags[@]}"
    "$python" stitch_eval.py --encoders "$first" --controllers "$second" "${flags[@]}"
}

catch() {
    local module=examples.catch episodes=100
    both_ways catch theme=night --env-id $module:Catch-v0 --total-timesteps 50000
    both_ways catch_continuous theme=night --env-id $module:CatchContinuous-v0 --total-timesteps 50000
}

minigrid() {
    local module=minigrid episodes=50
    both_ways minigrid inverted --env-id $module:MiniGrid-LavaGapS7-v0 --frame-stack 1
}

pendulum() {
    local module="" episodes=30
    both_ways pendulum inverted --env-id Pendulum-v1 --frame-skip 2
    "$python" - <<'PYTHON'
import numpy as np
import envs

rng = np.random.default_rng(0)
setup = envs.Setup("Pendulum-v1", "plain", frame_skip=2)
episodes = envs.play(setup, lambda seen: rng.uniform(-1, 1, (len(seen), 2)), range(1, 31))
print(f"Random play scores {np.mean([episode.score for episode in episodes]):.0f}.")
PYTHON
}

# Validation curves on CarRacing's `slow`, from nothing and from an agent of the standard task with its encoder frozen.
reuse() {
    local flags=(--task slow --total-timesteps 51200 --eval-every 4096 "${one_core[@]}")
    for seed in 1 2 3; do
        "$python" ppo_carracing.py "${flags[@]}" --seed $seed --run-dir runs/gym/fresh_$seed
        "$python" ppo_carracing.py "${flags[@]}" --seed $seed --run-dir runs/gym/frozen_$seed \
            --init-from pretrained/carracing_green --freeze encoder
    done
    "$python" - runs/gym/{fresh,frozen}_{1,2,3} >"$out/gym_reuse.csv" <<'PYTHON'
import csv, pathlib, sys

print("run,global_step,eval/score")
for run in map(pathlib.Path, sys.argv[1:]):
    for row in csv.DictReader((run / "metrics.csv").read_text().splitlines()):
        if row["eval/score"]:
            print(run.name, row["global_step"], row["eval/score"], sep=",")
PYTHON
}

parts=(catch minigrid pendulum reuse)
for part in "${@:-none}"; do
    [[ " ${parts[*]} " == *" $part "* ]] || { echo "error: name one or more of: ${parts[*]}" >&2; exit 1; }
done
mkdir -p "$out"
for part in "$@"; do "$part"; done
