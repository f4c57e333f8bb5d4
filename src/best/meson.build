job_sources += files(
  'finisher.c',
  'rework.c',
)
