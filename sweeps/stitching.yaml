# Each map against the number of anchors, on validation tracks. First:
#   python collect_anchors.py --drivers pretrained/carracing_green --visuals green red far --out anchors/green.npz
program: stitch_eval.py
command: ["${env}", "PATH=.venv/bin:${envvar:PATH}", python, "${program}", "${args}"]  # .venv need not be active
method: grid
metric: {name: eval/score, goal: maximize}
parameters:
  encoders: {value: [pretrained/carracing_red, pretrained/carracing_far]}
  controllers: {value: [pretrained/carracing_green]}
  anchors: {value: anchors/green.npz}
  methods: {values: [svd, ridge, kernel, tuned]}
  num_anchors: {values: [32, 128, 512, 2048, 8000]}
  first_episode_seed: {value: 100000}
  out: {value: runs/stitching_sweep.csv}
