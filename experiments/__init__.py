"""Studies, their report and the benchmark. They call the four scripts as commands."""
