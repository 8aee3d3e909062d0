# The example's game under both its themes, discrete and continuous, on two seeds. Put your own env's id and looks here.
program: ppo_gym.py
command: ["${env}", "PATH=.venv/bin:${envvar:PATH}", python, "${program}", "${args}"]  # .venv need not be active
method: grid
metric: {name: eval/score, goal: maximize}
parameters:
  env_id: {values: ["examples.catch:Catch-v0", "examples.catch:CatchContinuous-v0"]}
  visual: {values: [plain, theme=night]}
  seed: {values: [1, 2]}
  total_timesteps: {value: 50000}
