# A search over PPO's settings on CarRacing, judged on validation tracks.
program: ppo_carracing.py
command: ["${env}", "PATH=.venv/bin:${envvar:PATH}", python, "${program}", "${args}"]  # .venv need not be active
method: bayes
run_cap: 40
metric: {name: eval/score, goal: maximize}
parameters:
  learning_rate: {distribution: log_uniform_values, min: 0.0002, max: 0.003}  # YAML reads 2e-4 as text
  ent_coef: {distribution: log_uniform_values, min: 0.001, max: 0.03}
  gamma: {values: [0.97, 0.98, 0.99]}
  update_epochs: {values: [2, 3, 4]}
  clip_vloss: {values: [true, false]}
  eval_episodes: {value: 32}
