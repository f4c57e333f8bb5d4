job_sources += files(
  'family_rules.c',
  'policy.c',
  'unrecognised.c',
)
