#!/usr/bin/env bash
# Scores of single agents and pairs, a part at a time: bash experiments/reference.sh unpaired own
# Runs and scores that are already there are kept. PYTHON and OUT name another interpreter and scores file.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
cars=pretrained/carracing

score() { "$python" stitch_eval.py --out "${OUT:-results/reference.csv}" "$@"; }

own() {
    score --encoders ${cars}_green --controllers ${cars}_green --episodes 100
    score --encoders ${cars}_green --controllers ${cars}_green --episodes 10 --renderer gymnasium
}

relative() {
    "$python" experiments/run_study.py experiments/studies/carracing.toml --only train_green_relative_1
    score --controllers runs/carracing/green_relative_1 --episodes 100
}

unpaired() {
    "$python" experiments/run_study.py experiments/studies/carracing.toml --only train_{scrambled,no_idle}_absolute_1
    local flags=(--methods unpaired --episodes 20)
    score --encoders ${cars}_{red,far,blue_slow} --controllers ${cars}_green "${flags[@]}"
    for controller in ${cars}_{red,blue_slow}; do
        score --encoders "$controller" ${cars}_green --controllers "$controller" "${flags[@]}"
    done
    for controller in runs/carracing/{scrambled,no_idle}_absolute_1; do
        score --encoders "$controller" ${cars}_red --controllers "$controller" "${flags[@]}"
    done
    score --encoders pretrained/pong_{plain,green} --controllers pretrained/pong_{plain,green} --methods unpaired
}

sticky() {
    score --encoders pretrained/pong_sticky_{plain,green} --controllers pretrained/pong_sticky_{plain,green} --episodes 20
    score --encoders pretrained/pong_plain --controllers pretrained/pong_plain --sticky-actions 0.25
}

each_way() {  # two agents, and then flags for joining either to the other
    score --controllers "$1" "$2"
    score --encoders "$1" --controllers "$2" "${@:3}"
    score --encoders "$2" --controllers "$1" "${@:3}"
}

few_pairs() {
    local draw
    for draw in 0 1 2 3 4; do
        each_way ${cars}_{red,green} --cut 1 --num-anchors 1 4 --seed $draw
    done
    for draw in 0 1; do
        each_way pretrained/boxing_{plain,green} --cut 1 --num-anchors 16 --seed $draw
        each_way pretrained/pong_sticky_{plain,green} --methods local --num-anchors 64 --seed $draw
    done
}

fine_tuning() {  # each seed's stitch has the same path, so that its runs are one arm
    local seed stitch=runs/stitch_16 flags=(--total-timesteps 20480 --eval-every 4096 --eval-episodes 16 --visual red)
    for seed in 1 2 3; do
        rm -f $stitch/agent.pt
        score --encoders ${cars}_red --controllers ${cars}_green --num-anchors 16 --seed $seed \
            --first-episode-seed 100000 --episodes 16 --save-agent $stitch
        "$python" ppo_carracing.py "${flags[@]}" --seed $seed --run-dir runs/fine_tuning/fresh_$seed
        "$python" ppo_carracing.py "${flags[@]}" --seed $seed --run-dir runs/fine_tuning/tuned_$seed --init-from $stitch
    done
    "$python" tools/compare.py runs/fine_tuning --out figures/fine_tuning
    cp figures/fine_tuning/curves.png docs/img/fine_tuning.png
}

on_the_road() {
    local seed
    for seed in 1 2 3; do
        "$python" ppo_carracing.py --visual red --seed $seed --run-dir runs/on_the_road_$seed
        score --controllers runs/on_the_road_$seed --episodes 100
    done
}

parts="own on_the_road relative unpaired sticky few_pairs fine_tuning"
for part in ${@:-$parts}; do
    [[ " $parts " == *" $part "* ]] || { echo "error: there is no part '$part': use $parts" >&2; exit 1; }
    "$part"
done
