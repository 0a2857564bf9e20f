# Age from IXI's T1 scans, whole heads.
task: regression
label_column: age
max_minutes: 5
