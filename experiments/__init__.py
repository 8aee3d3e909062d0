"""Studies, their report and the benchmark. They run the scripts as commands, or call stitch_eval's public functions."""
