# Finds lesions from a table of centres and diameters in DICOM's coordinates, as LUNA16's annotations.csv has them.
task: detection
box_frame: lps
max_minutes: 5
