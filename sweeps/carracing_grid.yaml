# Every visual with every task, on four seeds.
program: ppo_carracing.py
command: ["${env}", "PATH=.venv/bin:${envvar:PATH}", python, "${program}", "${args}"]  # .venv need not be active
method: grid
metric: {name: eval/score, goal: maximize}
parameters:
  visual: {values: [green, red, blue, far]}
  task: {values: [standard, slow, scrambled, no_idle]}
  seed: {values: [1, 2, 3, 4]}
