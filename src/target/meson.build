job_sources += files(
  'devices.c',
  'findings.c',
  'launch.c',
  'limits.c',
  'mindie.c',
)
