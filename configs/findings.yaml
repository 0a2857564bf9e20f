# Several findings at once, from columns of yes and no. data_samples/classes.csv is such a table.
task: classification
label_column: [lesion, large]
max_minutes: 1
