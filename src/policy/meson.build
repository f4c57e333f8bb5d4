job_sources += files(
  'family_rules.c',
  'four_bit.c',
  'policy.c',
  'raises.c',
  'recipes.c',
  'unrecognised.c',
)
