job_sources += files(
  'checksums.c',
  'folder.c',
  'rules.c',
  'values.c',
)
