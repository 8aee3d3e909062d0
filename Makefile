PYTHON ?= python3
RUN = .venv/bin/python
BRIEFLY = --total-timesteps 102400 --num-workers 1 --device cpu

.PHONY: demo setup scratch quick test test-simulators check

# Stitch two pretrained agents, and film the result.
demo: setup
	$(RUN) stitch_eval.py --encoders pretrained/carracing_red --controllers pretrained/carracing_green --baselines \
		--num-anchors 48 --out demo/scores.csv --video demo/stitching.gif
	@echo "From 48 pairs only the trained encoder drives. From 1,000, the default, an untrained one does too."

setup: .venv/installed

# Train both agents first.
scratch: setup
	$(MAKE) --no-print-directory -j 2 demo/green/agent.pt demo/red/agent.pt
	$(RUN) collect_anchors.py --drivers demo/green --visuals green red --num-anchors 4000 --out demo/anchors.npz
	$(RUN) stitch_eval.py --encoders demo/red --controllers demo/green --anchors demo/anchors.npz --baselines \
		--methods svd default --out demo/scratch.csv --video demo/scratch.gif

demo/green/agent.pt:
	$(RUN) ppo_carracing.py $(BRIEFLY) --visual green --seed 1 --run-dir demo/green

demo/red/agent.pt:
	TQDM_POSITION=1 $(RUN) ppo_carracing.py $(BRIEFLY) --visual red --seed 2 --run-dir demo/red

quick: setup
	$(RUN) -m pytest -n 2 -m "not slow"

test: setup
	$(RUN) -m pytest -n 2 --dist worksteal

# With no display, MuJoCo needs Mesa's EGL: Debian's libegl1 and libgl1-mesa-dri.
test-simulators: setup
	$(RUN) -m pip install --quiet -r tests/simulators.txt
	$(RUN) -m pytest -n 2 tests/simulators.py

check: setup
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

.venv/installed: requirements.txt
	@$(PYTHON) .ci/check_system.py
	$(PYTHON) -m venv .venv
	$(RUN) -m pip install --quiet -r requirements.txt
	touch $@
