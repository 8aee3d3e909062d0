# The paper's three games under its three visuals, on four seeds.
program: ppo_atari.py
command: ["${env}", "PATH=.venv/bin:${envvar:PATH}", python, "${program}", "${args}"]  # .venv need not be active
method: grid
metric: {name: eval/score, goal: maximize}
parameters:
  env_id: {values: [PongNoFrameskip-v4, BoxingNoFrameskip-v4, BreakoutNoFrameskip-v4]}
  visual: {values: [plain, green, red]}
  seed: {values: [1, 2, 3, 4]}
