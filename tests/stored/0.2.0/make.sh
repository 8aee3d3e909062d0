#!/usr/bin/env bash
# How these samples were made: bash make.sh CHECKOUT_OF_7834939, in an empty folder.
set -euo pipefail
old=$1
export PYTHONPATH=$old
tiny="--num-envs 2 --num-steps 8 --num-minibatches 2 --eval-episodes 1 --num-workers 1 --device cpu"
gym="$old/ppo_gym.py $tiny --size 32"
continuous="--env-id examples.catch:CatchContinuous-v0"
play="--episodes 3 --max-steps 40 --actions sampled --device cpu --script examples.catch"

stop_early() {  # a run folder, then its command
    python "${@:2}" --total-timesteps 1600 --eval-every 0 --run-dir "$1" &
    until [[ -f $1/metrics.csv && $(wc -l < "$1/metrics.csv") -gt 80 ]]; do sleep 0.02; done
    kill $!
    wait $! || true
}

python $gym $continuous --total-timesteps 2048 --run-dir continuous
python $gym $continuous --total-timesteps 32 --visual theme=night --frame-stack 1 --seed 2 --run-dir night
python "$old/collect_anchors.py" --drivers continuous --encoders night --num-anchors 60 --steps 200 \
    --script examples.catch --out views.npz
python "$old/tools/adapt.py" continuous --visual inverted --script examples.catch --out repainted
python "$old/tools/adapt.py" continuous --visual dimmed --method distil --steps 20 --script examples.catch --out distilled
python - <<'PYTHON'
import envs
from tools.import_agent import import_network
from torch import manual_seed, nn

manual_seed(0)
setup = envs.Setup("Breakout", "plain", size=24, frame_skip=4, frame_stack=2, grey=True)
encoder = nn.Sequential(nn.Conv2d(1, 4, 4, stride=4), nn.BatchNorm2d(4), nn.GELU())
import_network(encoder, setup, mean=0.5, std=0.25, controller=nn.Linear(288, 4)).save("imported")
PYTHON

# An env with two pictures, of which that release showed its agents the depth.
cat > two_cameras.py <<'PYTHON'
import gymnasium as gym
import numpy as np

from examples.catch import Catch


def two_cameras():
    env = Catch(continuous=True)
    space = gym.spaces.Dict({"depth": gym.spaces.Box(0, 255, (48, 48), np.uint8), "rgb": env.observation_space})
    return gym.wrappers.TransformObservation(env, lambda rgb: {"rgb": rgb, "depth": rgb[::-1, :, 2]}, space)


gym.register("TwoCameras-v0", two_cameras)
PYTHON
python $gym --env-id two_cameras:TwoCameras-v0 --total-timesteps 32 --run-dir depth

python "$old/stitch_eval.py" --encoders night --controllers continuous --anchors views.npz $play --methods ridge \
    --save-agent stitched
python "$old/stitch_eval.py" --controllers continuous repainted distilled imported depth $play two_cameras
stop_early unfinished_gym $gym $continuous --visual theme=night --head relative --anchors views.npz --num-anchors 16 \
    --frame-stack 1
python -m zipfile -c trainers.zip "$old"/ppo_*.py
rm -rf ./*.png ./*/*.png ./*/script_*.py __pycache__
find . -name '.*.lock' -delete
