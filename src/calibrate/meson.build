job_sources += files(
  'calibrate.c',
  'encode.c',
  'extra_samples.c',
  'fingerprint.c',
  'goals.c',
  'resume_point.c',
  'rotations.c',
  'smooth.c',
  'statistics.c',
  'statistics_report.c',
  'statistics_writer.c',
  'work_file.c',
)
