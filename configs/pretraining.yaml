# Learns from scans without labels. Give the run folder as `pretrained` to any other task.
task: pretraining
max_minutes: 10
