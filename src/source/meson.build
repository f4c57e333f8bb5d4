job_sources += files(
  'reader.c',
)
