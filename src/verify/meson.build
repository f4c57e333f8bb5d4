job_sources += files(
  'checksums.c',
  'contents.c',
  'files.c',
  'planned.c',
  'rules.c',
  'rules_ascend.c',
  'rules_compressed_tensors.c',
  'values.c',
)
