#!/usr/bin/env bash
# The figures of docs/your_environment.md and docs/training.md, a part at a time: bash experiments/gym_envs.sh catch
# Runs and scores that are already there are kept. PYTHON and OUT name another interpreter and folder of results.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
out=${OUT:-results}
one_core=(--num-workers 1 --device cpu)
pairs=(40 400 4000)

# Two agents, with a look and a seed each, stitched both ways. Takes a name, the second look, then the trainer's flags.
both_ways() {
    local first=runs/gym/$1_1 second=runs/gym/$1_2
    "$python" ppo_gym.py "${@:3}" "${one_core[@]}" --seed 1 --run-dir "$first"
    "$python" ppo_gym.py "${@:3}" "${one_core[@]}" --seed 2 --run-dir "$second" --visual "$2"
    score --encoders "$second" --controllers "$first" --baselines --num-anchors "${pairs[@]}"
    score --encoders "$first" --controllers "$second" --baselines --num-anchors "${pairs[@]}"
    random_play "$first"
}

score() {
    "$python" stitch_eval.py "$@" --episodes "$episodes" --out "$out/gym_scores.csv" --device cpu ${module:+--script "$module"}
}

random_play() {
    "$python" - "$1" "$episodes" $module <<'PYTHON'
import sys
import numpy as np
import envs
from stitch_eval import load_agent

agent = load_agent(sys.argv[1], sys.argv[3:], device="cpu")
rng = np.random.default_rng(0)
width = agent.network.policy(*agent.setup.probe().values()).shape[1]
episodes = envs.play(agent.setup, lambda seen, *_: rng.uniform(-1, 1, (len(seen), width)), range(1, int(sys.argv[2]) + 1))
print(f"Random play scores {np.mean([episode.score for episode in episodes]):.3g}.")
PYTHON
}

catch() {
    local module=examples.catch episodes=100 pairs=(4000)
    both_ways catch theme=night --env-id $module:Catch-v0 --total-timesteps 30000
}

minigrid() {
    local module=minigrid episodes=50 pairs=(4000)
    both_ways minigrid inverted --env-id $module:MiniGrid-LavaGapS7-v0 --frame-stack 1
}

pendulum() {
    local module="" episodes=30 pairs=(4000)
    both_ways pendulum inverted --env-id Pendulum-v1 --frame-skip 2
}

cartpole() {
    local module=examples.control_suite episodes=10
    both_ways cartpole "colours=warm, shift=0.3" --env-id $module:Control-v0 --frame-skip 8 --total-timesteps 153600
}

lander() {
    local module="" episodes=30
    both_ways lander inverted --env-id LunarLander-v3 --frame-skip 4 --gamma 0.97 --total-timesteps 230400
}

doom() {
    local module=vizdoom.gymnasium_wrapper episodes=50
    local flags=(--task frame_skip=4 --frame-stack 1 --observe screen --ent-coef 0.05 --total-timesteps 51200)
    both_ways doom render_hud=True --env-id $module:VizdoomBasic-v1 "${flags[@]}"
}

reacher() {
    local module=examples.control_suite episodes=50
    local task="domain=reacher, goal=easy, hide=target, max_episode_steps=200"
    local flags=(--env-id $module:Control-v0 --task "$task" --frame-skip 4 --total-timesteps 51200)
    both_ways reacher colours=warm "${flags[@]}" --observe target
    "$python" ppo_gym.py "${flags[@]}" "${one_core[@]}" --run-dir runs/gym/reacher_untold
    score --controllers runs/gym/reacher_untold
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

parts=(catch minigrid pendulum cartpole lander doom reacher reuse)
for part in "${@:-none}"; do
    [[ " ${parts[*]} " == *" $part "* ]] || { echo "error: name one or more of: ${parts[*]}" >&2; exit 1; }
done
mkdir -p "$out"
for part in "$@"; do "$part"; done
