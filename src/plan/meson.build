job_sources += files(
  'cache_scales.c',
  'experts.c',
  'folds.c',
  'footprint.c',
  'format.c',
  'format_ascend.c',
  'format_compressed_tensors.c',
  'kv_cache.c',
  'plan.c',
  'planner.c',
  'size_limit.c',
)
