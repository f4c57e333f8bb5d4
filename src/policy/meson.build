job_sources += files(
  'policy.c',
  'unrecognised.c',
)
