job_sources += files(
  'cache.c',
  'footprint.c',
)
