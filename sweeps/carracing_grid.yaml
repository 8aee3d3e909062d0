# Every visual with every task, on four seeds.
program: ppo_carracing.py
method: grid
metric: {name: eval/score, goal: maximize}
parameters:
  visual: {values: [green, red, blue, far]}
  task: {values: [standard, slow, scrambled, no_idle]}
  seed: {values: [1, 2, 3, 4]}
