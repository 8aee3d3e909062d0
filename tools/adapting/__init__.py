"""The parts of adapt.py, repaint.py and distil.py."""
