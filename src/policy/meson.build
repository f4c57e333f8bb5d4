job_sources += files(
  'family_rules.c',
  'policy.c',
  'recipes.c',
  'unrecognised.c',
)
