job_sources += files(
  'claim.c',
  'codes.c',
  'destination.c',
  'executor.c',
  'frames.c',
  'identity.c',
  'maker.c',
  'output.c',
  'publish.c',
  'separation.c',
  'shares.c',
  'window.c',
)
