job_sources += files(
  'arrivals.c',
  'destination.c',
  'executor.c',
  'filler.c',
  'identity.c',
  'output.c',
  'publish.c',
  'separation.c',
  'shares.c',
  'window.c',
)
