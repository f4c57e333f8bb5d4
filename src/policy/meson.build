job_sources += files(
  'four_bit.c',
  'policy.c',
  'raises.c',
  'recipes.c',
  'unrecognised.c',
)
