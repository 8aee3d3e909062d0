"""The parts of adapt.py and of its methods: repaint.py, imitate.py and distil.py."""
