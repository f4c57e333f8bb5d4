job_sources += files(
  'folds.c',
  'format.c',
  'format_ascend.c',
  'format_compressed_tensors.c',
  'layout.c',
  'name_patterns.c',
  'plan.c',
  'repack.c',
)
