# Sex from IXI's T1 scans, whole heads at 96³.
task: classification
model: vit_tiny
max_minutes: 1
