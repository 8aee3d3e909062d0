"""The parts of import_agent.py."""
