job_sources += files(
  'claim.c',
  'destination.c',
  'executor.c',
  'frames.c',
  'identity.c',
  'output.c',
  'publish.c',
  'separation.c',
  'shares.c',
  'window.c',
)
