job_sources += files(
  'family_rules.c',
  'four_bit.c',
  'policy.c',
  'recipes.c',
  'unrecognised.c',
)
