#!/usr/bin/env bash
# How these samples were made: bash make.sh CHECKOUT_OF_f807c3e, in an empty folder.
set -euo pipefail
old=$1
tiny="--num-envs 2 --num-steps 8 --num-minibatches 2 --eval-episodes 1 --frame-skip 8 --num-workers 1 --device cpu"
car="$old/ppo_carracing.py $tiny --size 32"
play="--episodes 2 --max-steps 40 --actions sampled --device cpu"

stop_early() {  # a run folder, then its command
    python "${@:2}" --total-timesteps 1600 --eval-every 0 --run-dir "$1" &
    until [[ -f $1/metrics.csv && $(wc -l < "$1/metrics.csv") -gt 80 ]]; do sleep 0.02; done
    kill $!
    wait $! || true
}

python "$old/collect_anchors.py" --visuals green red --size 32 --frame-skip 8 --num-anchors 60 --steps 100 --out paired.npz
python $car --total-timesteps 32 --visual green --seed 1 --run-dir absolute
python $car --total-timesteps 32 --visual red --seed 2 --head relative --anchors paired.npz --num-anchors 16 --run-dir relative
python "$old/collect_anchors.py" --drivers absolute relative --pairing none --num-anchors 50 --out unpaired.npz
python "$old/stitch_eval.py" --encoders relative --controllers absolute --anchors paired.npz $play \
    --methods kernel --kernel-features 16 --save-agent stitched
python "$old/stitch_eval.py" --encoders absolute relative --controllers absolute relative --anchors paired.npz $play \
    --methods naive ridge
python "$old/stitch_eval.py" --encoders relative --controllers absolute --anchors unpaired.npz $play
stop_early unfinished_carracing $car
stop_early unfinished_atari "$old/ppo_atari.py" $tiny --size 24 --env-id Breakout
rm ./*.png
