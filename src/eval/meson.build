job_sources += files(
  'evaluate.c',
)
